import itertools
import math
import shutil
from dataclasses import replace

import pytest
import sacrebleu
import torch
import yaml
from safetensors.torch import load_file
from small_runs import (
    checkpoint,
    configure,
    limit_memory,
    losses,
    outcome,
    rows,
    saved_steps,
    train,
    trainer_for,
    weights,
)

import mtgraph
from mtgraph.config.run import Job
from mtgraph.distributed.world import World
from mtgraph.errors import UserError
from mtgraph.model.stored import load_model
from mtgraph.model.transformer import Transformer
from mtgraph.training import final_evaluation
from mtgraph.training.launch import launch
from mtgraph.training.objective import cross_entropy
from mtgraph.training.validation import Validator

NO_DROPOUT = {"model__dropout": 0.0, "model__attention_dropout": 0.0}


def first_gradient(trainer):
    shard = next(trainer.loader.shards(0, 0))
    trainer.backward(shard.micro_batches, 1, 1 / shard.global_tokens)
    trainer.gradients.all_reduce()
    return trainer.gradients.flat


def script_bleu(monkeypatch, scores):
    evaluate, scores = Validator.evaluate, iter(scores)
    monkeypatch.setattr(Validator, "evaluate", lambda *a: evaluate(*a) | {"bleu": next(scores)})


def spoil_steps(monkeypatch, is_spoilt):
    label_states, calls = Transformer.label_states, itertools.count(1)

    def spoilt(network, *arguments):
        states = label_states(network, *arguments)
        return states * math.nan if network.training and is_spoilt(next(calls)) else states

    monkeypatch.setattr(Transformer, "label_states", spoilt)


def test_run_learns_and_leaves_a_whole_folder(tmp_path, cache, messages):
    results = train(tmp_path, cache, max_steps=60, eval_every=30, micro_batch_tokens=192)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] - 2
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["trainer"]["max_steps"] == 60
    references = trainer_for(tmp_path, cache).data.test.reference_texts()[0]
    lines = (tmp_path / "test.hyp").read_text().splitlines()
    assert results["test"]["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(lines, [references]).score, abs=0.005
    )
    steps = rows(tmp_path)
    seconds = sum(row["tokens"] / row["tokens_per_second"] for row in steps)
    assert results["tokens_per_second"] == pytest.approx(sum(r["tokens"] for r in steps) / seconds)
    assert f"mtgraph translate {tmp_path}" in messages.text


def test_dev_scores_equal_their_formulas(tmp_path, cache):
    trainer = trainer_for(tmp_path, cache)
    dev, network = trainer.data.dev, trainer.state.network.eval()
    batch = network.batch(dev.windows([(n, n, n + 1) for n in range(len(dev))]))
    logits = network.logits(network.label_states(batch)).detach()
    scores = trainer.score_dev()
    nll = torch.nn.functional.cross_entropy(logits, batch.labels)
    assert scores["perplexity"] == pytest.approx(math.exp(nll), rel=1e-4)
    assert scores["accuracy"] == pytest.approx((logits.argmax(1) == batch.labels).double().mean())


def test_accumulated_gradient_is_that_of_the_whole_batch(tmp_path, cache):
    trainer = trainer_for(tmp_path, cache, micro_batch_tokens=192, **NO_DROPOUT)
    (whole,) = next(trainer.loader.shards(0, 0)).micro_batches
    loss = cross_entropy(trainer.state.network, whole.batch, 0.1).total / whole.batch.target_tokens
    loss.backward()
    parts = first_gradient(trainer_for(tmp_path, cache, **NO_DROPOUT))
    torch.testing.assert_close(parts, trainer.gradients.flat)


def test_recomputing_activations_keeps_the_gradient_with_dropout(tmp_path, cache):
    recomputed = first_gradient(trainer_for(tmp_path, cache, recompute=True))
    torch.testing.assert_close(recomputed, first_gradient(trainer_for(tmp_path, cache)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(tmp_path, cache, precision):
    found = {}
    for name in ("fp32", precision):
        trainer = trainer_for(tmp_path, cache, precision=name, clip_norm=None, **NO_DROPOUT)
        trainer.step(next(trainer.loader.shards(0, 0)), 0.01)
        found[name] = trainer.gradients.flat
    assert 0 < (found[precision] - found["fp32"]).norm() < 0.1 * found["fp32"].norm()


def test_gradient_is_clipped_to_the_norm(tmp_path, cache):
    trainer = trainer_for(tmp_path, cache, clip_norm=0.01)
    trainer.step(next(trainer.loader.shards(0, 0)), 0.01)
    assert trainer.gradients.flat.norm().item() == pytest.approx(0.01, rel=1e-4)


def test_out_of_memory_splits_micro_batches_and_keeps_the_gradient(tmp_path, cache, messages):
    def limited(most_tokens):
        trainer = trainer_for(tmp_path, cache, **NO_DROPOUT)
        limit_memory(trainer.state.network, most_tokens)
        return trainer

    expected = first_gradient(limited(1000))
    torch.testing.assert_close(first_gradient(limited(25)), expected)
    assert messages.text.count("splitting micro-batches") == 1
    with pytest.raises(UserError, match="Out of memory on a single window"):
        first_gradient(limited(1))


def test_non_finite_gradient_skips_its_step(tmp_path, cache, monkeypatch):
    spoil_steps(monkeypatch, lambda step: step == 2)
    results = train(tmp_path, cache, max_steps=3, save_every=1, micro_batch_tokens=192)
    assert (results["skipped_steps"], losses(tmp_path)[1]) == (1, None)
    stored = [(checkpoint(tmp_path, n) / "training.safetensors").read_bytes() for n in (1, 2, 3)]
    assert stored[0] == stored[1] != stored[2]


@pytest.mark.parametrize("max_steps", [6, 100])
def test_run_of_non_finite_gradients_stops_unsaved(tmp_path, cache, monkeypatch, max_steps):
    spoil_steps(monkeypatch, lambda step: step > 2)
    with pytest.raises(UserError, match="non-finite gradients in a row"):
        train(tmp_path, cache, max_steps=max_steps, save_every=2, micro_batch_tokens=192)
    assert saved_steps(tmp_path) == [2]
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_run_whose_weights_blew_up_is_reported_as_diverged(tmp_path, cache, precision):
    with pytest.raises(UserError, match="diverged by step"):
        train(tmp_path, cache, max_steps=12, precision=precision, optimizer__peak_rate=2e4)
    assert "diverged" in (tmp_path / "error.txt").read_text()
    assert not (tmp_path / "results.json").exists()


def test_each_test_set_is_scored_against_all_its_references(tmp_path, cache, messages):
    corpus = shutil.copytree(cache / "corpus", tmp_path / "corpus")
    german = (corpus / "test.de").read_text("utf-8").splitlines()
    others = [line.replace("Der", "Ein").replace("ie", "as") for line in german]
    (corpus / "other.de").write_text("\n".join(others), "utf-8")
    tests = [{"source": "test.en", "target": ["test.de", "other.de"]}, "dev.{lang}"]
    run = tmp_path / "run"
    scores = train(run, cache, max_steps=40, dataset__path=str(corpus), dataset__test=tests)["test"]
    lines, *streams = ((run / f"test.{n}").read_text().splitlines() for n in ("hyp", "ref", "ref2"))
    first, second = scores["parts"].values()
    assert first["chrf"] == sacrebleu.corpus_chrf(lines[:11], [german, others]).score
    assert second["chrf"] == sacrebleu.corpus_chrf(lines[11:], [streams[0][11:]]).score
    assert scores["chrf"] == sacrebleu.corpus_chrf(lines, streams).score
    assert [s["signature"][:7] for s in (first, second)] == ["nrefs:2", "nrefs:1"]
    assert "2 sets pooled" in messages.text


def test_patience_stops_and_the_best_checkpoint_is_kept_and_chosen(tmp_path, cache, monkeypatch):
    script_bleu(monkeypatch, [1, 5, 2, 3, 4, 4.5])
    results = train(tmp_path, cache, eval_every=1, save_every=1, patience=3, keep_last=2)
    assert (results["steps"], results["ended_by"]) == (5, "trainer.patience")
    assert (saved_steps(tmp_path), results["dev"]["bleu"]) == ([2, 4, 5], 5)
    torch.testing.assert_close(weights(tmp_path / "model"), weights(checkpoint(tmp_path, 2)))


def test_any_metric_picks_the_best_checkpoint(tmp_path, cache, monkeypatch, messages):
    wrong_words = iter([2, 0, 1, 3])

    def translations(_validator, split, beam):
        added = " x" * next(wrong_words, 0)
        return [(n, line + added) for n, line in enumerate(split.reference_texts()[0])]

    monkeypatch.setattr(Validator, "_own_translations", translations)
    script_bleu(monkeypatch, [1, 2, 3, 4])
    results = train(tmp_path, cache, eval_every=1, patience=2, average_last=1, best_metric="ter")
    assert (results["steps"], results["model_steps"], results["dev"]["ter"]) == (4, [2], 0)
    assert "  ter 0  (best)" in messages.text
    with pytest.raises(UserError, match="best_metric was ter, and is now bleu"):
        train(tmp_path, cache, max_steps=9)


def test_a_job_gives_the_sweeper_its_best_dev_bleu(tmp_path, cache, monkeypatch):
    script_bleu(monkeypatch, [7.5, 2])
    config = configure(tmp_path, cache, max_steps=2, eval_every=1, average_last=1)
    assert launch(config, Job()) == 7.5


def test_average_of_the_scheduled_checkpoints_is_chosen_if_better(tmp_path, cache, monkeypatch):
    script_bleu(monkeypatch, [1, 2])
    settings = {"max_steps": 7, "save_every": 2, "average_last": 3, "save_minutes": 1e-9}
    assert train(tmp_path, cache, **settings)["model_steps"] == [4, 6, 7]
    parts = [weights(checkpoint(tmp_path, step)) for step in (4, 6, 7)]
    mean = {name: sum(part[name] for part in parts) / 3 for name in parts[0]}
    torch.testing.assert_close(weights(tmp_path / "model"), mean)


def test_checkpoints_are_also_saved_by_the_clock(tmp_path, cache):
    train(tmp_path, cache, max_steps=5, save_minutes=1e-9)
    assert saved_steps(tmp_path) == [4, 5]


def test_minutes_count_across_resumes(tmp_path, cache):
    first = train(tmp_path, cache, max_steps=4)
    second = train(tmp_path, cache, max_minutes=(first["seconds"] + 1e-6) / 60)
    assert (second["steps"], second["ended_by"]) == (5, "trainer.max_minutes")


def test_checkpoint_holds_the_running_average_beside_the_raw_weights(tmp_path, cache):
    train(tmp_path, cache, ema=True, max_steps=12, save_every=1)
    before, after = (weights(checkpoint(tmp_path, step)) for step in (11, 12))
    raw = load_file(checkpoint(tmp_path, 12) / "training.safetensors")
    torch.testing.assert_close(
        after, {k: v.lerp(raw[f"raw/{k}"], 10 / 12) for k, v in before.items()}
    )
    assert not torch.equal(after["target_embedding"], raw["raw/target_embedding"])


def test_a_run_that_dies_in_its_test_has_the_chosen_model(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(final_evaluation, "_choose_model", lambda _: ([1], {"nll": 1.0}))
    monkeypatch.setattr(final_evaluation, "_test", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, cache, max_steps=2, eval_every=9, save_every=1)
    models = (load_model(own).network.state_dict() for own in (tmp_path, checkpoint(tmp_path, 1)))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_the_context_recipe_takes_both_phases_and_resumes_in_either(tmp_path, cache, messages):
    corpus = tmp_path / "talks"
    corpus.mkdir()
    for file in (cache / "corpus").iterdir():
        lines = file.read_text("utf-8").splitlines(keepends=True)
        marked = ["<d>\n" * (n % 7 == 0) + line for n, line in enumerate(lines)]
        (corpus / file.name).write_text("".join(marked), "utf-8")
    recipe = "experiment=context", f"dataset.path={corpus}", "graph.k=2", "dataset.context=48"
    settings = {"max_steps": 8, "save_every": 1, "eval_every": 2, "keep_last": 9}
    settings |= {"min_context": 24, "sentence_share": 0.2}
    results = train(tmp_path / "whole", cache, *recipe, **settings)
    assert "sentence phase ends at step 4" in messages.text
    assert max(results["model_steps"]) > 4
    models = [load_model(checkpoint(tmp_path / "whole", step)) for step in (4, 5)]
    assert [model.context for model in models] == [0, 48]
    assert mtgraph.load(tmp_path / "whole").model.overlap == 0.1

    for last in 4, 6:
        run = shutil.copytree(tmp_path / "whole", tmp_path / str(last))
        (run / "results.json").unlink()
        for step in range(last + 1, 9):
            shutil.rmtree(checkpoint(run, step))
        train(run, cache, *recipe, **settings)
        assert outcome(run) == outcome(tmp_path / "whole")

    for step in range(4, 9):
        shutil.rmtree(checkpoint(run, step))
    train(run, cache, *recipe, **settings | {"max_steps": 3})
    assert "ends before its windows" in messages.text
    assert mtgraph.load(run).model.context == 0


@pytest.mark.slow
def test_documents_are_translated_in_windows_and_their_contrastive_set_scored(
    tmp_path, cache, messages
):
    results = train(tmp_path, cache, "dataset=toy_documents", max_steps=30, micro_batch_tokens=999)
    trainer = trainer_for(tmp_path, cache, "dataset=toy_documents")
    sources, starts = trainer.data.test.source_text(), trainer.data.test.document_starts.tolist()
    documents = [sources[a:b] for a, b in itertools.pairwise([*starts, len(sources)])]
    translator, lines = mtgraph.load(tmp_path), (tmp_path / "test.hyp").read_text().split("\n")[:-1]
    assert lines == [*itertools.chain(*translator.translate_documents(documents))]
    assert lines != translator.translate(sources)
    assert results["test_document_starts"] == {"": starts}
    assert f"translate {tmp_path}\n" in messages.text
    assert results["contrastive"]["items"] > 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_compiled_layers_give_the_same_gradient(tmp_path, cache):
    compiled = first_gradient(trainer_for(tmp_path, cache, compile=True, **NO_DROPOUT))
    torch.testing.assert_close(compiled, first_gradient(trainer_for(tmp_path, cache, **NO_DROPOUT)))


def test_batches_built_ahead_come_in_the_order_of_the_plan(tmp_path, cache):
    feed = trainer_for(tmp_path, cache).loader
    ahead = replace(feed, world=World(device=torch.device("meta"))).shards(1, 3)
    for step in [*feed.plan.epoch(1)[3:], *feed.plan.epoch(2)]:
        found = [micro_batch.bounds.tolist() for micro_batch in next(ahead).micro_batches]
        assert found == [spans.tolist() for spans in step.micro_batches]
