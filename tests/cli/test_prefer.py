import json

import pytest
import sacrebleu
from command_line import call

import mtgraph
from mtgraph.metrics import metric_named


@pytest.mark.parametrize(("metric", "sign"), [("bleu+chrf", 1), ("ter", -1)])
def test_the_best_and_the_worst_sample_are_kept(toy_run, tmp_path, capfd, metric, sign):
    lines = {}
    for name in ("src", "ref"):
        lines[name] = (toy_run / f"test.{name}").read_text("utf-8").splitlines()[:12]
        (tmp_path / name).write_text("\n".join(lines[name]), "utf-8")
    files = (
        "--source",
        tmp_path / "src",
        "--reference",
        tmp_path / "ref",
        "-o",
        tmp_path / "p.jsonl",
    )
    said = call(capfd, "prefer", toy_run, *files, "--metric", metric, "--temperature", 1.5).err
    made = [json.loads(line) for line in (tmp_path / "p.jsonl").read_bytes().splitlines()]
    options = {"sample": True, "n_best": 8, "top_k": 10, "temperature": 1.5}
    drawn = mtgraph.load(toy_run).candidates([[line] for line in lines["src"]], **options)
    scorers, expected = [getattr(sacrebleu, f"sentence_{name}") for name in metric.split("+")], []

    def score(text, reference):
        return sign * sum(scorer(text, [reference]).score for scorer in scorers)

    for source, reference, (samples,) in zip(*lines.values(), drawn, strict=True):
        scores = [score(sample.text, reference) for sample in samples]
        expected += [(source, max(scores), min(scores))] * (max(scores) > min(scores))
    assert len(expected) > 3 and f"{12 - len(expected)} sources are left out" in said
    assert expected == [
        (r["source"], *(score(r[k], r["reference"]) for k in ("chosen", "rejected"))) for r in made
    ]


def test_without_references_the_samples_judge_each_other(toy_run, tmp_path, capfd):
    (tmp_path / "src").write_text("The dog finds a lamp.\n\n")
    words = "prefer", toy_run, "-i", tmp_path / "src", "-o", tmp_path / "p.jsonl"
    assert "score alike" in call(capfd, *words, "--top-k", 1, expect=1).err
    assert [path.name for path in tmp_path.iterdir()] == ["src"]
    call(capfd, *words, "--temperature", 2, "--samples", 32)
    made = json.loads((tmp_path / "p.jsonl").read_bytes())
    assert made["chosen_score"] > made["rejected_score"] and "reference" not in made


def test_a_corpus_has_the_mean_of_its_bleu_and_chrf():
    lines, references = (
        ["the dog sleeps in a house", "it rains"],
        [["the dog sleeps in it", "rain"]],
    )
    metric = metric_named("bleu+chrf", "en")
    both = sacrebleu.corpus_bleu(lines, references), sacrebleu.corpus_chrf(lines, references)
    found = metric.score(metric.statistics(lines, lines, references))
    assert found == pytest.approx(sum(own.score for own in both) / 2)
