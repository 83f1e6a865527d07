"""Today's code trains, resumes, scores and translates as commit c620754 did."""

import json
import shutil

import pytest
from command_line import call
from release import record

import mtgraph

RECORDED = json.loads((record.FORMAT_2 / "outcomes.json").read_text("utf-8"))
# Another processor rounds differently. A changed dropout mask alone moves a loss by about 1e-2.
TOLERANCE = 2e-4
EVERYDAY = ["t5_tuned", "bart_tuned", "own_layers"]


@pytest.fixture
def folder(tmp_path, monkeypatch, unmended_loops):
    record.lay_out(tmp_path)
    for family in ("t5", "bart"):
        shutil.copytree(record.FORMAT_2 / family, tmp_path / family)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_as_recorded(outcomes):
    for name, found in outcomes.items():
        for key, recorded in RECORDED[name].items():
            for index, (ours, theirs) in enumerate(zip(found[key], recorded, strict=True)):
                if theirs is not None:
                    expected = theirs if key == "n_best" else pytest.approx(theirs, TOLERANCE, 1e-4)
                    assert ours == expected, (name, key, index)


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[pytest.mark.slow] * (c not in EVERYDAY)) for c in record.CASES_2],
)
def test_the_loss_curve_scores_and_translations_are_the_releases(folder, capfd, case):
    call(capfd, *record.overrides(case), "finetune.add_characters=false")  # Its default.
    assert_as_recorded(record.outcomes_of(folder / case))
    if case == "t5_tuned":
        tuned = record.last_checkpoint(folder / case)
        assert_as_recorded({"ensemble": record.answers("t5", tuned, n_best=3)})


@pytest.mark.parametrize("case", record.STOPPED_2)
def test_a_run_that_the_release_stopped_ends_as_it_would_have(folder, capfd, case):
    shutil.copytree(record.FORMAT_2 / case, folder / case)
    record.replace_in(folder / case, record.FOLDER, str(folder), "training.json")
    assert "Resuming from step" in call(capfd, *record.overrides(case)).err
    assert_as_recorded(record.outcomes_of(folder / case))


@pytest.mark.parametrize("search", record.SEARCHES)
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_search_finds_what_the_releases_did(family, search):
    found = record.answers(record.FORMAT_2 / family, **record.SEARCHES[search])
    assert_as_recorded({f"{family} {search}": found})


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_glossary_changes_only_the_lines_that_lack_their_term(family):
    sources = record.lines_of("en", "dev", "test")
    free = [line[0] for line in RECORDED[f"{family} beam"]["n_best"]]
    # The first line has its term already, and the second must be searched again.
    glossary = {"book": free[0].split()[-1].rstrip("."), "must": "Lehrer Lehrer"}
    translator = mtgraph.load(record.FORMAT_2 / family, device="cpu")
    found = translator.translate(sources, beam=4, glossary=glossary)
    for source, translation, recorded in zip(sources, found, free, strict=True):
        if "must" in source:
            assert glossary["must"] in translation and glossary["must"] not in recorded
        else:
            assert translation == recorded
