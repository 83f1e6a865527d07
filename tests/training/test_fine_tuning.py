import json
import shutil

import pytest
import torch
import yaml
from command_line import call
from small_models import saved_model
from small_runs import checkpoint, losses, outcome, results, rows, train, weights

import mtgraph
from mtgraph.cli.hydra.inherit import apply_defaults
from mtgraph.graphs.topology import Topology
from mtgraph.model.lora import add_adapter, merge_adapters
from mtgraph.model.stored import open_weights, save_model

LORA = ["finetune.lora_rank=2", "trainer.ema=true", "trainer.save_every=2"]


@pytest.fixture(scope="module")
def start(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("start")
    train(
        folder, cache, "graph=dense", "graph.max_distance=3", max_steps=40, micro_batch_tokens=192
    )
    return folder


@pytest.fixture
def tune(start, cache, tmp_path, capfd, monkeypatch):
    """As a user would: with nothing of the model typed again."""
    monkeypatch.chdir(tmp_path)

    def tune(*overrides, name="run", expect=0):
        corpus = "dataset=custom", f"dataset.path={cache}/corpus", f"cache_dir={cache}"
        quick = "trainer.max_steps=2", "trainer.batch_tokens=192", "trainer.log_every=1"
        given = f"init_from={start}", f"run_dir={name}", "wandb.mode=disabled", *overrides
        printed = call(capfd, *corpus, *quick, *given, expect=expect)
        tune.messages, tune.output = printed.err, printed.out
        return tmp_path / name

    return tune


def config_of(run_dir):
    return yaml.safe_load((run_dir / "config.yaml").read_text())


def test_shape_graph_and_vocabulary_are_inherited_and_the_start_is_scored(tune, start):
    run = tune()
    config, before = config_of(run), config_of(start)
    assert (config["model"], config["graph"]) == (before["model"], before["graph"])
    assert (run / "model/joint.spm").read_bytes() == (start / "model/joint.spm").read_bytes()
    # A fifth of the dataset's 0.006, in the first of 20 steps of warm-up.
    assert rows(run)[0]["learning_rate"] == pytest.approx(0.0012 / 20)
    first = rows(run, "dev")[0]
    assert (first["step"], first["nll"]) == (0, pytest.approx(results(start)["dev"]["nll"]))
    tune("--cfg", "job")
    shown = yaml.safe_load(tune.output)
    for name in ("model", "graph", "optimizer"):
        assert {
            key: value if value != {} else None for key, value in shown[name].items()
        } == config[name]


@pytest.mark.parametrize(
    ("override", "graph", "rate"),
    [
        ("graph.max_distance=5", {"_target_": "dense", "max_distance": 5}, 0.0012),
        ("graph.k=2", {"_target_": "bpt", "k": 2, "clip": 2}, 0.0012),
        ("graph=bpt", {"_target_": "bpt", "k": 4, "clip": 2}, 0.0012),
        (
            "graph=routed",
            {"_target_": "routed", "near": 128, "budget": 768, "router": None, "max_distance": 3},
            0.0012,
        ),
        ("optimizer.peak_rate=0.006", {"_target_": "dense", "max_distance": 3}, 0.006),
        ("experiment=documents", {"_target_": "dense", "max_distance": 3}, 0.0002),
    ],
)
def test_what_the_user_chose_wins(tune, override, graph, rate):
    tune(override, "--cfg", "job")
    config = yaml.safe_load(tune.output)
    assert config["graph"] == graph | {"_target_": f"mtgraph.graphs.{graph['_target_']}"}
    assert config["optimizer"]["peak_rate"] == pytest.approx(rate)


def test_a_router_is_inherited_only_by_name(tune, tmp_path):
    (tmp_path / "nearest.py").write_text(
        "import torch\n"
        "def spans(queries, keys, allowed, count, first=1):\n"
        "    return torch.full((*queries.shape[:2], 1), first)\n"
    )
    named = "graph=routed", "graph.router._target_=nearest.spans"
    run = tune(*named, "graph.router.first=2", "graph.budget=64", "decoding.beam=1")
    tune(f"init_from={run}", name="next", expect=1)
    assert "graph.router._target_=nearest.spans" in tune.messages
    tune(f"init_from={run}", *named, "--cfg", "job")
    graph = yaml.safe_load(tune.output)["graph"]
    assert graph["router"] == {"_target_": "nearest.spans", "first": 2} and graph["budget"] == 64


def test_the_start_stays_the_model_if_training_makes_it_worse(tune, start):
    run = tune(
        "optimizer.peak_rate=30",
        "trainer.max_steps=4",
        "trainer.save_every=1",
        "trainer.keep_last=1",
    )
    assert results(run)["model_steps"] == [0] and "did not improve" in tune.messages
    torch.testing.assert_close(weights(run / "model"), weights(start / "model"), rtol=0, atol=0)


def test_another_graph_keeps_every_weight_and_starts_its_own_tables_at_zero(tune, start):
    first = weights(
        checkpoint(tune("graph=window", "model.positions=both", "model.spans=learned"), 0)
    )
    assert "2 tables start afresh" in tune.messages
    for name, before in weights(start / "model").items():
        assert (
            not first[name].any()
            if name.endswith(".relative")
            else torch.equal(first[name], before)
        )


def test_a_dense_model_starts_on_bpt_as_good_as_it_was(tune, start):
    run = tune("graph=bpt", "graph.k=32")
    assert config_of(run)["model"]["spans"] == "pooled"
    assert "afresh" not in tune.messages
    assert rows(run, "dev")[0]["nll"] == pytest.approx(results(start)["dev"]["nll"], abs=1e-4)


@pytest.mark.parametrize(
    ("before", "now", "spans"),
    [("repeats", "graph=bpt", "pooled"), ("bpt", "model.spans=auto", "learned")],
)
def test_a_start_keeps_its_kind_of_spans_only_if_it_has_some(tmp_path, capfd, before, now, spans):
    model = saved_model()
    model.network.topology = Topology({"_target_": f"mtgraph.graphs.{before}"})
    save_model(tmp_path, model)
    printed = call(capfd, "--cfg", "job", f"init_from={tmp_path}", now).out
    assert yaml.safe_load(printed)["model"]["spans"] == spans


def test_naming_a_shape_keeps_how_spans_and_windows_are_read():
    settings = {"model": {"dim": 128, "spans": "learned"}, "graph": {}}
    apply_defaults(settings, {"model.dim": 16, "model.spans": "pooled"}, {"model"})
    assert settings["model"] == {"dim": 128, "spans": "pooled"}


@pytest.mark.slow
def test_another_language_pair_may_keep_the_vocabulary_or_learn_its_own(tune, start):
    swapped = "dataset.source_lang=de", "dataset.target_lang=en"
    assert mtgraph.load(tune(*swapped)).model.source_lang == "de"
    renewed = *swapped, "finetune.new_vocabulary=true", "dataset.vocab_size=400"
    tune(*renewed, name="new")
    old, new = (
        mtgraph.load(start).model,
        mtgraph.load(checkpoint(tune(*renewed, "trainer.max_steps=3", name="new"), 0)).model,
    )
    assert len(new.subwords.target) == 400 < len(old.subwords.target)
    tables = [m.network.target_embedding[m.subwords.target.encode(["The"])[0]] for m in (old, new)]
    torch.testing.assert_close(*tables)


@pytest.mark.slow
def test_a_resume_notices_a_choice_that_differs_from_what_was_inherited(tune):
    tune("finetune.new_vocabulary=true", "dataset.vocab_size=400")
    for change, message in [
        ("graph=window", "graph.max_distance was 3, and is now 16"),
        ("optimizer=lamb", "optimizer.name was muon"),
        ("dataset.vocab_size=390", "vocab_size was 400"),
    ]:
        tune("finetune.new_vocabulary=true", "dataset.vocab_size=400", change, expect=1)
        assert message in tune.messages


def test_the_users_own_files_win_over_what_is_inherited(tune, tmp_path):
    files = {
        "optimizer/mine": "peak_rate: 0.5",
        "experiment/base": "# @package _global_\nmodel: {dropout: 0.4}",
        "experiment/mine": "# @package _global_\ndefaults: [/experiment/base]",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    tune("optimizer=mine", "experiment=mine", "--config-dir", tmp_path, "--cfg", "job")
    config = yaml.safe_load(tune.output)
    assert (config["optimizer"]["peak_rate"], config["model"]["dropout"]) == (0.5, 0.4)
    assert (config["optimizer"]["warmup_steps"], config["model"]["dim"]) == (20, 16)


def test_prepare_encodes_as_fine_tuning_will(tune, start, cache, capfd, tmp_path):
    keys = "dataset=custom", f"dataset.path={cache}/corpus", f"init_from={start}", "cache_dir=own"
    assert "Preparing" in call(capfd, "prepare", *keys).err
    tune("cache_dir=own")
    assert "Preparing" not in tune.messages


@pytest.mark.slow
def test_a_resume_needs_neither_the_start_nor_its_settings(tune, start, tmp_path):
    moved = f"init_from={shutil.copytree(start / 'model', tmp_path / 'moved')}"
    whole = tune(moved, "trainer.max_steps=4", name="whole")
    tune(moved)
    shutil.rmtree(tmp_path / "moved")
    assert outcome(tune(moved, "trainer.max_steps=4")) == outcome(whole)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.heads=4", "model.heads was 2, and is now 4"),
        ("model=tiny", "Leave out model="),
        ("init_from=nowhere", "does not exist"),
        ("finetune.freeze=[encoder]", "matches nothing"),
        ("finetune.freeze=[*]", "leaves nothing to train"),
        ("finetune.lora_alpha=4", "Also set finetune.lora_rank"),
    ],
)
def test_a_refused_start_leaves_no_run(tune, capfd, tmp_path, override, message):
    tune(override, expect=1)
    assert message in tune.messages
    assert "holds no run" in call(capfd, "compare", tmp_path, expect=1).err


@pytest.mark.slow
def test_code_that_a_stored_model_names_is_not_imported_unasked(tune, start, tmp_path):
    path = shutil.copytree(start / "model", tmp_path / "theirs") / "config.json"
    path.write_text(path.read_text().replace("mtgraph.graphs.dense", "absent.graph"))
    assert config_of(tune("init_from=theirs"))["graph"]["_target_"] == "mtgraph.graphs.bpt"
    assert "To keep it, add graph._target_=absent.graph" in tune.messages
    path.write_text(
        path.read_text().replace(
            '"encoder_layer": null', '"encoder_layer": {"_target_": "absent.Layer"}'
        )
    )
    tune("init_from=theirs", name="other", expect=1)
    assert "add model.encoder_layer._target_=absent.Layer" in tune.messages


def read_weights(folder):
    return {name: weight[...] for name, weight in open_weights(folder).items()}


def test_frozen_weights_stay_and_the_others_learn(tune, start):
    run = tune("finetune.freeze=[encoder_layers,*_embedding]", "trainer.ema=false")
    before, after = weights(start / "model"), read_weights(checkpoint(run, 2))
    frozen = {name for name in before if name.startswith(("encoder_layers.", "target_embedding"))}
    assert {name for name in before if torch.equal(before[name], after[name])} == frozen
    assert weights(checkpoint(run, 2)).keys() == before.keys() - frozen


def test_an_adapter_computes_what_its_merged_matrix_does():
    torch.manual_seed(0)
    network, inputs = torch.nn.Sequential(torch.nn.Linear(5, 3)), torch.randn(4, 5)
    before = network(inputs)
    add_adapter(network[0], 2, 0.7)
    assert torch.equal(network(inputs), before)
    torch.nn.init.normal_(network[0].lora_b)
    merged = merge_adapters(network.state_dict(), 0.7)
    assert merged.keys() == {"0.weight", "0.bias"} and not torch.allclose(network(inputs), before)
    torch.testing.assert_close(
        network(inputs), inputs @ merged["0.weight"][...].T + merged["0.bias"]
    )


@pytest.mark.slow
def test_lora_has_small_checkpoints_that_resume_and_translate(tune, start, tmp_path):
    settings = *LORA, "finetune.lora_targets=[*.qkv]", "optimizer.peak_rate=0.1"
    whole = tune(*settings, "trainer.max_steps=6", name="whole")
    tune(*settings, "trainer.max_steps=3")
    assert outcome(tune(*settings, "trainer.max_steps=6")) == outcome(whole)
    last = checkpoint(whole, 6)
    assert all(".qkv.lora_" in name for name in weights(last))
    assert results(whole)["trained_parameters"] == 2 * 2 * (16 + 48)
    before, merged = weights(start / "model"), read_weights(last)
    assert weights(whole / "model").keys() == merged.keys() == before.keys()
    ranks = [
        torch.linalg.matrix_rank(merged[n] - before[n], atol=1e-5) for n in before if "qkv" in n
    ]
    assert ranks == [2, 2]

    # The dev loss was that of the merged weights that the checkpoint gives.
    sources, targets = (
        (start / name).read_text().splitlines() for name in ("test.src", "test.ref")
    )
    assert mtgraph.load(last).score(sources, targets) != mtgraph.load(start).score(sources, targets)
    with pytest.raises(mtgraph.errors.UserError, match="take the run's model/ folder"):
        mtgraph.load(shutil.copytree(last, tmp_path / "alone"))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    from pretrained_models import save_random_model

    folder = tmp_path_factory.mktemp("t5")
    save_random_model("t5", folder)
    return folder


@pytest.mark.slow
def test_a_pretrained_model_brings_its_recipe_and_gains_the_corpuss_characters(tune, t5, capfd):
    quick = f"init_from=hf:{t5}", "decoding.max_length_ratio=0", "decoding.beam=1"
    config = config_of(tune(*quick, "finetune.add_characters=false"))
    assert (config["optimizer"]["name"], config["optimizer"]["peak_rate"]) == ("noam", 3e-4)
    assert config["graph"]["_target_"] == "mtgraph.graphs.dense"
    assert "They are trained as <unk>" in tune.messages
    run = tune(*quick, *LORA, name="grown")
    model = mtgraph.load(run).model
    references = (run / "test.ref").read_text("utf-8").splitlines()
    assert model.subwords.target.decode(model.subwords.target.encode(references)) == references
    assert all(".lora_" in name for name in weights(checkpoint(run, 2)))
    assert json.loads((run / "model/config.json").read_text())["origin"]["name"]
    assert "init_from=hf:" in call(capfd, "translate", t5, expect=1).err


@pytest.mark.slow
def test_lora_on_a_pretrained_model_trains_alike_on_two_processes(tune, t5):
    settings = f"init_from=hf:{t5}", *LORA, "trainer.max_steps=6", "trainer.micro_batch_tokens=96"
    settings += "decoding.max_length_ratio=0", "optimizer.peak_rate=0.05"
    one, two = tune(*settings, name="one"), tune(*settings, "trainer.nproc=2", name="two")
    assert losses(two) == pytest.approx(losses(one), rel=1e-4)
    assert rows(two, "dev")[-1]["nll"] == pytest.approx(rows(one, "dev")[-1]["nll"], rel=1e-4)
    assert rows(one, "dev")[-1]["nll"] != rows(one, "dev")[0]["nll"]
