import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from small_models import LINES, saved_model

import mtgraph
from mtgraph.errors import UserError
from mtgraph.model.stored import average_weights, load_model, save_model
from mtgraph.translation.translator import Translator


def store(folder, model):
    folder.mkdir(parents=True, exist_ok=True)
    save_model(folder, model)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("place", ["", "model", "checkpoints/step-00000007"])
def test_a_stored_model_translates_as_before(tmp_path, place):
    model = saved_model(context=30, beam=2)
    store(tmp_path / place, model)
    loaded = mtgraph.load(tmp_path, device="cpu")
    assert loaded.candidates([LINES]) == Translator(model).candidates([LINES])


def test_a_graph_from_outside_is_imported_only_when_trusted(tmp_path, monkeypatch):
    folder = store(tmp_path / "model", saved_model("sentences"))
    edit_config(folder, graph={"_target_": "outsider.graph"})
    (tmp_path / "outsider.py").write_text("from small_models import sentence_nodes as graph")
    monkeypatch.syspath_prepend(tmp_path)
    for trust in [(), ["another.graph"], "outsider.graph_two"]:
        with pytest.raises(UserError, match=r"--trust outsider\.graph"):
            mtgraph.load(folder, trust=trust)
    assert "outsider" not in sys.modules
    assert len(mtgraph.load(folder, trust=["outsider.graph"]).translate(LINES)) == len(LINES)


def test_only_the_four_graphs_count_as_built_in(tmp_path):
    edit_config(store(tmp_path, saved_model()), graph={"_target_": "mtgraph.graphs.builtin.count"})
    with pytest.raises(UserError, match="--trust"):
        mtgraph.load(tmp_path)


@pytest.mark.parametrize("kept", [0, 0.5, None])
def test_any_damaged_file_is_named(tmp_path, kept):
    for path in list(store(tmp_path, saved_model()).iterdir()):
        whole = path.read_bytes()
        path.unlink() if kept is None else path.write_bytes(whole[: int(kept * len(whole))])
        with pytest.raises(UserError, match=path.name):
            mtgraph.load(tmp_path)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "Upgrade mtgraph"),
        ({"model": {"dim": 64, "encoder_layers": 1, "decoder_layers": 1}}, "does not describe"),
        ({"graph": None}, "does not describe"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, message):
    edit_config(store(tmp_path, saved_model()), **changes)
    with pytest.raises(UserError, match=message):
        mtgraph.load(tmp_path)


def test_the_average_is_the_mean(tmp_path):
    models = [saved_model(seed=seed) for seed in range(3)]
    folders = [store(tmp_path / str(n), model) for n, model in enumerate(models)]
    for name, mean in average_weights(folders).items():
        torch.testing.assert_close(mean[...], sum(m.network.state_dict()[name] for m in models) / 3)
    with pytest.raises(UserError, match="different models"):
        average_weights([folders[0], store(tmp_path / "dense", saved_model("dense"))])


@pytest.mark.parametrize("place", [-1, 20_000, 100])
def test_one_wrong_bit_in_the_weights_is_noticed(tmp_path, place):
    path = store(tmp_path, saved_model()) / "model.safetensors"
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        mtgraph.load(tmp_path)


def test_an_edited_config_is_used_with_a_warning(tmp_path, messages):
    mtgraph.load(store(tmp_path, saved_model()))
    assert not messages.text
    edit_config(tmp_path, context=7)
    assert mtgraph.load(tmp_path).model.context == 7
    assert "was changed after it was saved" in messages.text


def test_a_reader_gets_one_whole_model_while_another_is_saved(tmp_path):
    models, is_done = [saved_model(seed=seed) for seed in range(2)], threading.Event()
    store(tmp_path, models[0])

    def keep_saving():
        for model in itertools.takewhile(lambda _: not is_done.is_set(), itertools.cycle(models)):
            save_model(tmp_path, model)

    def checksum(model):
        return tuple(weight.sum().item() for weight in model.network.state_dict().values())

    sums, expected = set(), set(map(checksum, models))
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(keep_saving)
        try:
            for load in range(2000):  # A slow disk may take long over the second model.
                sums.add(checksum(load_model(tmp_path)))
                if load >= 40 and len(sums) > 1:
                    break
        finally:
            is_done.set()
        saving.result()
    assert sums == expected
