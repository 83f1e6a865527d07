"""An imported model in other directions than that of its import."""

import json
import shutil

import pytest
from command_line import call
from pretrained_models import SOURCES, greedy
from small_runs import rows

from mtgraph.convert.importing import import_model
from mtgraph.errors import UserError
from mtgraph.translation.translator import Translator


@pytest.fixture(scope="module")
def folders(pretrained, tmp_path_factory):
    t5 = shutil.copytree(pretrained("t5")[0], tmp_path_factory.mktemp("t5") / "t5")
    tasks = {"task_specific_params": {"translation_en_to_fr": {}, "summarization": {}}}
    config = json.loads((t5 / "config.json").read_text())
    (t5 / "config.json").write_text(json.dumps(config | tasks))
    return lambda family: str(t5 if family == "t5" else pretrained(family)[0])


@pytest.mark.parametrize("family", ["t5", "marian_tags", "m2m100", "nllb", "mbart25", "mbart50"])
def test_another_direction_translates_as_an_import_of_it(folders, family):
    source = "en" if family in ("t5", "marian_tags") else "cs"
    usual = Translator(import_model(folders(family), "en", "de"))
    chosen = usual.for_languages(source, "fr")
    expected = Translator(import_model(folders(family), source, "fr"))
    assert chosen.model.subwords.framing != usual.model.subwords.framing
    assert greedy(chosen, SOURCES) == greedy(expected, SOURCES)
    assert usual.score(SOURCES, SOURCES, source_lang=source, target_lang="fr") == expected.score(
        SOURCES, SOURCES
    )
    with pytest.raises(UserError, match=r"no target language tlh\. Choose from: .*de.*fr"):
        usual.translate(SOURCES, target_lang="tlh")


@pytest.fixture
def tune(folders, cache, tmp_path, capfd):
    corpus = shutil.copytree(cache / "corpus", tmp_path / "corpus")
    for path in list(corpus.glob("*.de")):
        path.with_suffix(".fr").write_text(path.read_text("utf-8").lower(), "utf-8")

    def tune(family, pairs, *more, expect=0):
        run = tmp_path / pairs
        settings = [f"init_from=hf:{folders(family)}", f"run_dir={run}", f"dataset.pairs=[{pairs}]"]
        settings += ["dataset=custom", f"dataset.path={corpus}", f"cache_dir={cache}"]
        settings += ["trainer.max_steps=1", "trainer.batch_tokens=200", "dataset.test=[]", *more]
        quick = "decoding.max_length_ratio=0", "decoding.max_length_extra=1", "wandb.mode=disabled"
        printed = call(capfd, *settings, *quick, expect=expect)
        return printed.err if expect else rows(run, "dev")[0]

    return tune


@pytest.mark.parametrize("family", ["t5", "mbart25"])
def test_fine_tuning_gives_each_direction_its_own_tags(tune, family):
    both = tune(family, "en-de,fr-en", "dataset.train=[train,{file:dev,tag:bt}]")
    assert both["fr-en/nll"] == pytest.approx(tune(family, "fr-en")["nll"], rel=0.01)


def test_a_model_without_tags_is_refused_two_targets(tune):
    assert "no tags that tell en-de from en-fr" in tune("marian", "en-de,en-fr", expect=1)
