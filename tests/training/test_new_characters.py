import numpy as np
import pytest
import torch
from pretrained_models import CORPUS, SOURCES, greedy, save_random_model
from small_models import add_tokens

from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.model import ModelConfig
from mtgraph.config.run import RunConfig
from mtgraph.config.training import FinetuneConfig
from mtgraph.convert.importing import import_model
from mtgraph.convert.tokens import network_with
from mtgraph.data.windows import Window
from mtgraph.training import new_characters
from mtgraph.training.fine_tuning import read_initial_model
from mtgraph.translation.translator import Translator


def start_of(family, folder, targets, **finetune):
    """The imported model, and what fine-tuning on these targets starts from."""
    save_random_model(family, folder / "hf")
    (folder / "train.en").write_text("A dog runs.\n" * len(targets), "utf-8")
    (folder / "train.de").write_text("".join(f"{line}\n" for line in targets), "utf-8")
    config = RunConfig(
        DatasetConfig("custom", path=str(folder), source_lang="en", target_lang="de"),
        finetune=FinetuneConfig(**finetune),
        init_from=f"hf:{folder / 'hf'}",
        cache_dir=str(folder / "cache"),
    )
    return import_model(str(folder / "hf"), "en", "de"), read_initial_model(config)


@pytest.mark.parametrize("family", ["t5", "marian", "marian_split", "nllb"])
def test_lost_characters_are_added_and_other_text_translates_as_before(family, tmp_path):
    targets = ["Ein Hund läuft nach Øre.", "Das kleine Kind sieht ein Øre, ein ñ\u200b.", *CORPUS]
    model, initial = start_of(family, tmp_path, targets)
    tokenizer = initial.subwords.target
    assert tokenizer.decode(tokenizer.encode(["Øre ñ"])) == ["Øre ñ"]
    assert not initial.has_new_tokens  # So LoRA leaves the tables alone.
    before = greedy(Translator(model), SOURCES[:2])
    shape, graph = ModelConfig(**initial.description["model"]), initial.description["graph"]
    model.network = network_with(initial.weights, shape, graph, initial.subwords)
    model.subwords = initial.subwords
    assert greedy(Translator(model), SOURCES[:2]) == before


def test_the_tables_learn_a_new_script(tmp_path):
    assert start_of("t5", tmp_path, ["Собака бежит."])[1].has_new_tokens


@pytest.mark.parametrize(("family", "finetune"), [("bart", {}), ("t5", {"add_characters": False})])
def test_nothing_is_added_if_bytes_spell_it_or_it_is_not_wanted(family, finetune, tmp_path):
    model, initial = start_of(family, tmp_path, ["Ein Øre."], **finetune)
    assert initial.subwords.fingerprint == model.subwords.fingerprint


def test_a_new_row_beats_unk_just_where_it_is_the_label(tmp_path, monkeypatch):
    monkeypatch.setattr(new_characters, "MAX_CHANGE", 10)  # These states are random.
    save_random_model("flan", tmp_path)
    old = import_model(str(tmp_path), "en", "de")
    model, first = add_tokens(old, ["Ø", "ñ"]), len(old.subwords.target)
    network, tokenizer = model.network, model.subwords.target
    pairs = [("A dog runs.", "Ein Øre"), ("Two cats", "Das ñ")] * 20
    examples = [
        Window(*([np.array(ids)] for ids in tokenizer.encode(pair)), framing=model.subwords.framing)
        for pair in pairs
    ]
    new_characters.aim_rows(network, examples, first, tokenizer.unknown)
    batch, rows = network.batch(examples[:2]), torch.tensor([tokenizer.unknown, first, first + 1])
    with torch.no_grad():
        winners = rows[network.logits(network.label_states(batch))[:, rows].argmax(1)]
    assert torch.equal(winners, batch.labels.where(batch.labels >= first, tokenizer.unknown))
