import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import ctranslate2
import pytest
import sentencepiece
import torch
import yaml
from command_line import call
from pretrained_models import FAMILIES, SOURCES, STEPS, greedy, load_oracle, prefix_of
from small_models import LINES, add_tokens, network, saved_model, subwords

import mtgraph
from mtgraph.convert import to_ctranslate2, to_transformers
from mtgraph.convert.exporting import export_model
from mtgraph.convert.importing import import_model
from mtgraph.errors import UserError
from mtgraph.model.stored import save_model
from mtgraph.tokenizers.subwords import train_subwords
from mtgraph.translation.translator import Translator

FORMATS = ["transformers", "ctranslate2"]
# The snowman is spelt in bytes. Our Translator would replace a character that has a lookalike.
OWN_SOURCES = [*LINES[:2], "A ☃  runs."]
OWN_LAYER = {"_target_": "mtgraph.model.layers.Layer", "cross": False}


def own_model(vocabulary=None, **settings):
    vocabulary = vocabulary or subwords()
    random_network = network("dense", len(vocabulary.target), **{"tie": "none"} | settings)
    with torch.no_grad():
        for weight in random_network.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return replace(saved_model(), network=random_network, subwords=vocabulary)


def translate_as_the_card_says(folder, lines, forced):
    """Runs the program in README.md, with a greedy search of STEPS tokens."""
    program = re.search(
        r"```python\n.*?\n\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.S
    )[1]
    steps = STEPS + forced
    program = re.sub(r"beam_size=\d+", f"beam_size=1, max_decoding_length={steps}", program)
    program = program.replace("**inputs", f"**inputs, num_beams=1, max_length={steps + 1}")
    setup, *rest = re.split(r"\n(?=inputs =|pieces =)", program)
    names = {"folder": str(folder)}
    exec(setup, names)
    for line in lines:
        names["line"] = line
        exec(*rest, names)
        yield names["translation"]


def assert_exports_alike(model, kind, folder, lines=SOURCES):
    export_model(model, kind, folder, None)
    forced = len(model.subwords.framing.target_prefix)
    found = [text.strip() for text in translate_as_the_card_says(folder, lines, forced)]
    assert found == [text.strip() for text in greedy(Translator(model), lines)]
    assert any(found)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_imported_model_translates_alike_after_export(pretrained, family, kind, tmp_path):
    # Not the languages that its files name.
    model = import_model(str(pretrained(family)[0]), "de", "fr")
    assert_exports_alike(model, kind, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "family", ["t5", "older mbart50", "marian_split", "m2m100", "nllb", "bart"]
)
def test_added_tokens_are_exported(pretrained, family, kind, tmp_path):
    folder = shutil.copytree(pretrained(family.split()[-1])[0], tmp_path / "in")
    if family.startswith("older"):
        (folder / "tokenizer.json").unlink()
        shutil.copytree(folder / "raw", folder, dirs_exist_ok=True)
    model = add_tokens(import_model(str(folder), "en", "de"), ["<br>", "語"])
    model.network.output_matrix.data[-2:] *= 30  # as if it had learnt to write them
    lines = ["A <br> do<br>g r語s.", SOURCES[0]]
    assert_exports_alike(model, kind, tmp_path / "out", lines)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ctranslate2", {}),
        ("ctranslate2", {"norm": "post", "head_dim": 8, "gated": True, "activation": "silu"}),
        ("ctranslate2", {"positions": "absolute", "tie": "all"}),
        ("transformers", {"positions": "absolute"}),
        ("transformers", {"positions": "absolute", "norm": "post", "tie": "all"}),
    ],
)
def test_our_own_dense_model_translates_alike_after_export(kind, settings, tmp_path):
    assert_exports_alike(own_model(**settings), kind, tmp_path / "out", OWN_SOURCES)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_direction_of_our_own_model_is_exported_with_its_tag(kind, tmp_path, capfd):
    tagged = subwords().with_tags(["de", "fr"], ["bt"])[0].for_languages("en", "de")
    model = replace(own_model(tagged, positions="absolute"), pairs=["en-de", "en-fr"])
    save_model(tmp_path, model)
    command = "export", tmp_path, "--format", kind, "-o", tmp_path / "out"
    assert "several target languages: de, fr" in call(capfd, *command, expect=1).err
    call(capfd, *command, "--target-lang", "fr")  # It compares the log-probabilities itself.
    holder = tmp_path / "out" / ("README.md" if kind == "transformers" else "config.json")
    assert ">>fr<<" in holder.read_text("utf-8")
    found = translate_as_the_card_says(tmp_path / "out", OWN_SOURCES, 0)
    assert list(found) == greedy(mtgraph.load(tmp_path, target_lang="fr"), OWN_SOURCES)


@pytest.mark.slow
def test_a_run_with_lora_and_new_characters_is_exported_whole(pretrained, cache, tmp_path, capfd):
    settings = [f"init_from=hf:{pretrained('marian')[0]}", f"run_dir={tmp_path / 'run'}"]
    settings += ["dataset=custom", f"dataset.path={cache}/corpus", f"cache_dir={cache}"]
    settings += ["finetune.lora_rank=2", "finetune.add_characters=true", "trainer.max_steps=2"]
    call(capfd, *settings, "decoding.max_length_ratio=0", "decoding.beam=1", "wandb.mode=disabled")
    expected = greedy(mtgraph.load(tmp_path / "run"), LINES[:2])
    for kind in FORMATS:
        call(capfd, "export", tmp_path / "run", "--format", kind, "-o", tmp_path / kind)
        assert list(translate_as_the_card_says(tmp_path / kind, LINES[:2], 0)) == expected
        card = (tmp_path / kind / "README.md").read_text("utf-8")
        assert "lora_rank: 2" in card and "signature: nrefs:1" in card


def test_pieces_go_to_ctranslate2_as_they_are(tmp_path, capfd):
    model = own_model()
    model.subwords = train_subwords(LINES * 3, [line.upper() for line in LINES] * 3, 330, False)
    model.network.output_matrix.data[model.subwords.target.forbidden] *= 30
    save_model(tmp_path, model)
    call(capfd, "export", tmp_path, "--format", "ctranslate2", "-o", tmp_path / "out")
    source, target = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / "out" / f"{side}.spm"))
        for side in ("source", "target")
    )
    results = ctranslate2.Translator(str(tmp_path / "out")).translate_batch(
        source.encode(OWN_SOURCES, out_type=str), beam_size=1, max_decoding_length=STEPS
    )
    found = [target.decode(result.hypotheses[0]) for result in results]
    assert found == greedy(mtgraph.load(tmp_path), OWN_SOURCES)


@pytest.mark.parametrize(
    ("kind", "model", "remedy"),
    [
        ("ctranslate2", lambda: saved_model("bpt"), "the graph bpt: needs graph=dense"),
        ("transformers", lambda: saved_model("dense", context=64), "dataset.context=0"),
        ("ctranslate2", lambda: own_model(positions="both"), "model.positions=relative or"),
        ("ctranslate2", lambda: own_model(relative="buckets"), "graph.max_distance=128"),
        ("ctranslate2", lambda: own_model(encoder_layer=OWN_LAYER), "the built-in layers"),
        ("ctranslate2", lambda: own_model(kv_heads=1), "needs model.kv_heads=null"),
        ("ctranslate2", lambda: own_model(relative="rotary"), "model.relative=rotary beside an"),
        ("ctranslate2", lambda: own_model(layer_windows=[999]), r"needs model.layer_windows=\[\]"),
        ("transformers", lambda: own_model(positions="absolute", logit_cap=99.0), "logit_cap=0"),
        ("transformers", lambda: own_model(encoder_layers=0, tie="all"), "without a prompt"),
        ("transformers", own_model, "needs model.positions=absolute\nUse --format ctranslate2"),
        (
            "transformers",
            lambda: saved_model("bpt", context=64),
            "graph=dense\n.*dataset.context=0\n.*model.positions=absolute\nTrain",
        ),
    ],
)
def test_what_a_format_cannot_express_is_refused_with_a_remedy(kind, model, remedy, tmp_path):
    with pytest.raises(UserError, match=remedy):
        export_model(model(), kind, tmp_path / "out", None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", FORMATS)
def test_an_export_searches_as_the_model_does(pretrained, kind, tmp_path):
    model = import_model(str(pretrained("bart")[0]), "en", "de")
    model.decoding = replace(model.decoding, min_length=5, no_repeat_ngram=1)
    assert_exports_alike(model, kind, tmp_path / "out", SOURCES[:2])
    if kind == "transformers":
        assert import_model(str(tmp_path / "out"), "en", "de").decoding == model.decoding
    else:
        assert "min_decoding_length=6" in (tmp_path / "out/README.md").read_text("utf-8")


def test_a_tokenizer_is_exported_without_old_paths_and_with_the_names_of_its_inputs(
    pretrained, tmp_path
):
    path = shutil.copytree(pretrained("mbart50")[0], tmp_path / "in") / "tokenizer_config.json"
    old = {"tokenizer_file": None, "special_tokens_map_file": "/old/map", "name_or_path": "/old"}
    path.write_text(json.dumps(json.loads(path.read_text()) | old))
    model = add_tokens(import_model(str(path.parent), "en", "de"), ["語"])
    export_model(model, "transformers", tmp_path / "out", None)
    written = json.loads((tmp_path / "out" / path.name).read_text())
    assert written.keys().isdisjoint(old)
    assert written["model_input_names"] == ["input_ids", "attention_mask"]


def test_an_export_with_which_the_cards_program_fails_never_appears(tmp_path, monkeypatch):
    usage = to_transformers.usage
    broken = lambda *a, **k: usage(*a, **k).replace("**inputs", "**inputs, token_type_ids=0")  # noqa: E731
    monkeypatch.setattr(to_transformers, "usage", broken)
    with pytest.raises(UserError, match=r"token_type_ids.*nothing was written"):
        export_model(own_model(positions="absolute"), "transformers", tmp_path / "out", None)
    assert not list(tmp_path.iterdir())


def test_the_card_has_no_local_path_and_no_secret_that_a_run_stored(tmp_path, capfd):
    (tmp_path / "model").mkdir()
    save_model(tmp_path / "model", own_model())
    urls = ["https://me:SECRET@host.org/SECRET/train.tsv?key=SECRET", "https://host.org/get/SECRET"]
    urls += ["https://SECRET.org", "https://host.org/dev.tsv?next=/SECRET.txt"]
    recipe = {
        "dataset": {"path": "/home/SECRET", "urls": urls, "train": [{"file": "../SECRET/a.tmx"}]},
        "init_from": "hf:/models/SECRET/t5",
        "loss": {"_target_": "mine.loss", "api_key": "SECRET", "weight": 0.5},
        "trainer": {"best_metric": "comet:~/SECRET/model.ckpt"},
        "finetune": {"add_tokens": ["</b>"]},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(recipe))
    call(capfd, "export", tmp_path, "--format", "ctranslate2", "-o", tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert "SECRET" not in card and str(tmp_path) not in card
    assert all(text in card for text in ["train.tsv", "a.tmx", "mine.loss", "weight: 0.5", "</b>"])


@pytest.mark.parametrize("module", [to_transformers, to_ctranslate2])
def test_an_export_that_differs_never_appears(module, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "with_leading_space", lambda model: model)
    kind = module.__name__.rpartition("_")[2]
    with pytest.raises(UserError, match="nothing was written"):
        export_model(own_model(positions="absolute"), kind, tmp_path / "out", None)
    assert not list(tmp_path.iterdir())


def test_the_card_has_the_recipe_and_scores_and_keeps_text_as_text(pretrained, tmp_path, capfd):
    run, stored = tmp_path / "run", Path(__file__).parents[1] / "stored" / "format-1" / "run"
    (run / "model").mkdir(parents=True)
    model = import_model(str(pretrained("t5")[0]), "en", "de")
    save_model(run / "model", replace(model, origin={"name": "some/t5", "revision": "abc"}))
    shutil.copy(stored / "results.json", run)
    recipe = {"dataset": {"path": "x\n```\n<script>"}, "seed": 7}
    (run / "config.yaml").write_text(yaml.safe_dump(recipe | {"wandb": {"entity": "me"}}))
    call(capfd, "export", run, "--format", "transformers", "-o", tmp_path / "out")

    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "some/t5"
    blocks = re.findall(r"^(`{3,})yaml\n(.*?)^ *\1`*$", card, re.S | re.M)
    _, scores, shown = (yaml.safe_load(text) for _, text in blocks)
    assert (shown["dataset"]["path"], shown["seed"]) == (recipe["dataset"]["path"], 7)
    assert "wandb" not in shown
    results = json.loads((run / "results.json").read_text())
    assert [scores["test"][key] for key in ("bleu", "signature")] == [
        results["test"][key] for key in ("bleu", "signature")
    ]
    oracle = load_oracle(tmp_path / "out", prefix_of("t5"))
    assert [oracle.translate(SOURCES[0])] == greedy(Translator(model), SOURCES[:1])
