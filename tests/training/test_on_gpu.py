"""Training on a GPU. Without one it is the stand-in, which alone can count waits and uploads."""

import math
import signal
import time
from contextlib import closing, contextmanager
from unittest import mock

import pytest
import torch
from annotated_text import chain_tree
from small_runs import (
    checkpoint,
    configure,
    losses,
    outcome,
    results,
    saved_steps,
    train,
    trainer_for,
    weights,
)
from stand_in import counting, on_gpu, on_stand_in, run, run_ranks

import mtgraph
from mtgraph.attention import dispatch
from mtgraph.cli.hydra.compose import composed_config, inherit
from mtgraph.cli.hydra.overrides import offer_unions
from mtgraph.config.run import Job
from mtgraph.distributed.signals import Signals, Stopped
from mtgraph.distributed.world import World, join
from mtgraph.model import lora
from mtgraph.training.launch import launch
from mtgraph.training.optimizers import pack_state
from mtgraph.training.run import run_rank
from mtgraph.training.trainer import Trainer

GPU = World(device=torch.device("cuda", 0))
NO_DROPOUT = {"model__dropout": 0.0, "model__attention_dropout": 0.0}
ONE_PASS = {"batch_tokens": 64, "micro_batch_tokens": 64}
SHORT_RUN = {"max_steps": 3, "log_every": 2, "micro_batch_tokens": 192, "nproc": 1}
T5 = "model.relative=buckets model.norm_type=rms model.gated=true model.activation=gelu_tanh"
WINDOWS = "dataset.documents=blank dataset.context=48"
# Each graph, precision and optimizer once. The rest is what takes another path through a step.
CASES = {
    "bpt": "graph.k=2 trainer.clip_percentile=50",
    "dense": "graph=dense trainer.precision=fp16 optimizer=muon trainer.ema=true",
    "absolute": "graph=dense model.positions=absolute model.norm=post model.tie=none",
    "window": "graph=window trainer.precision=fp32 optimizer=lamb",
    "strided": "graph=strided trainer.r_drop=1 trainer.recompute=true",
    "text": "graph=dependency+repeats trainer.subword_sampling=0.2",
    "pooled": f"graph.k=2 {WINDOWS} model.spans=pooled model.cross_context=1",
    "running text": f"graph.k=2 {WINDOWS} {T5} model.spans=pooled model.running_text=true "
    "trainer.word_masking=0.1 trainer.context_weight=0.5 dataset.overlap=0.3",
}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory, cache):
    """The small corpus with a few lines to score: with trees, and as documents."""
    folder = tmp_path_factory.mktemp("corpora")
    for name in "trees", "documents":
        (folder / name).mkdir()
    for file in (cache / "corpus").iterdir():
        lines = file.read_text("utf-8").splitlines()[: None if file.stem == "train" else 3]
        (folder / "trees" / file.name).write_text("\n".join(lines), "utf-8")
        (folder / "trees" / f"{file.name}.conllu").write_text("".join(map(chain_tree, lines)))
        documents = ("\n".join(lines[n : n + 5]) for n in range(0, len(lines), 5))
        (folder / "documents" / file.name).write_text("\n\n".join(documents), "utf-8")
    return folder


def overrides(case, corpora):
    offer_unions("dependency+repeats")
    corpus = corpora / ("documents" if WINDOWS in CASES[case] else "trees")
    return *CASES[case].split(), f"dataset.path={corpus}"


def is_stand_in():
    return torch.cuda.get_device_name() == "Stand-in"


@contextmanager
def kernels(interpreted=False):
    """Triton's interpreter is slow, so on the stand-in most tests do as if Triton were missing."""
    is_able = dispatch.is_able
    missing = ("triton", "tiles") if is_stand_in() and not interpreted else ()
    with mock.patch.object(dispatch, "is_able", lambda n, *a: n not in missing and is_able(n, *a)):
        yield


@contextmanager
def never_waiting(uploads):
    """A real GPU raises at a wait. The stand-in also knows the uploads."""
    if is_stand_in():
        with counting() as counts:
            yield
        assert not counts.waits and not counts.unpinned, counts
        assert counts.uploads.total() == uploads, counts
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@on_gpu
def test_a_step_is_the_cpus_and_never_waits(tmp_path, cache, corpora, case):
    groups, settings = overrides(case, corpora), NO_DROPOUT | ONE_PASS
    ours = trainer_for(tmp_path, cache, *groups, world=GPU, **settings)
    plain = trainer_for(tmp_path, cache, *groups, precision="fp32", **settings)
    with kernels(), closing(ours.loader.shards(0, 0)) as shards:
        for trainer, shard in (ours, next(shards)), (plain, next(plain.loader.shards(0, 0))):
            trainer.step(shard, 1e-3)
            trainer.sync_metrics()
        tolerance = 1e-3 if ours.precision.name == "fp32" else 0.1
        assert ours.progress.total.loss == pytest.approx(plain.progress.total.loss, tolerance / 10)
        assert ours.gradient_norm == pytest.approx(plain.gradient_norm, tolerance)
        floor = 1e-3 * plain.gradients.flat.norm()
        for name, expected in plain.state.network.named_parameters():
            error = ours.state.network.get_parameter(name).grad.cpu() - expected.grad
            assert error.norm() < 2 * tolerance * (expected.grad.norm() + floor), name
        with never_waiting(uploads=1):
            ours.step(next(shards), 1e-3)


@pytest.mark.parametrize(("precision", "waits"), [("auto", 2), ("fp16", 6)])
@on_stand_in
def test_the_loop_waits_only_to_log_and_uploads_once_a_micro_batch(
    tmp_path, cache, precision, waits
):
    settings = {"precision": precision, "log_every": 3, "micro_batch_tokens": 96}
    trainer = trainer_for(tmp_path, cache, world=GPU, **settings)
    counts, micro_batches = counts_of_six_steps(trainer)
    assert counts.waits.total() == waits, counts
    assert counts.uploads.total() == micro_batches > 6 and not counts.unpinned, counts


def counts_of_six_steps(trainer):
    """After a first step, and with how many micro-batches this rank had in them."""
    limits, trainer.clock_zero = trainer.config.trainer, time.monotonic()
    with kernels():
        limits.max_steps = 1
        trainer._take_steps()
        limits.max_steps, trainer.progress.step = 6, 0
        with counting() as counts:
            trainer._take_steps()
    steps = trainer.loader.plan.epoch(0)[1:7]
    return counts, sum(len(trainer.world.shard(list(step.micro_batches))) for step in steps)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@on_gpu
def test_a_run_stops_at_a_signal_and_goes_on(tmp_path, cache, corpora, precision):
    settings = SHORT_RUN | {"precision": precision, "dataset__path": str(corpora / "trees")}
    whole, stopped, step = tmp_path / "whole", tmp_path / "stopped", Trainer.step

    def signalled(trainer, *arguments):
        step(trainer, *arguments)
        signal.raise_signal(signal.SIGTERM)

    with kernels():
        train(whole, cache, **settings)
        with mock.patch.object(Trainer, "step", signalled), pytest.raises(Stopped):
            train(stopped, cache, **settings)
        assert saved_steps(stopped) == [1]
        train(stopped, cache, **settings | {"precision": "auto"})
    assert results(stopped)["precision"] == results(whole)["precision"]
    if is_stand_in():  # A real GPU's atomic sums round differently each time.
        assert results(whole)["precision"] == precision.replace("auto", "bf16")
        assert outcome(stopped) == outcome(whole)
    assert losses(stopped) == pytest.approx(losses(whole), rel=0.01)


@pytest.mark.gpu
@on_gpu
def test_a_model_is_fine_tuned_and_translates(tmp_path, cache, corpora, toy_run):
    sources, expected = (
        (toy_run / name).read_text("utf-8").splitlines()[:3] for name in ("test.src", "test.hyp")
    )
    given = [f"init_from={toy_run}", f"run_dir={tmp_path}", f"cache_dir={cache}"]
    given += ["dataset=custom", f"dataset.path={corpora / 'trees'}", "wandb.mode=disabled"]
    given += ["dataset.source_lang=en", "dataset.target_lang=de", "finetune.lora_rank=2"]
    given += ["trainer.max_steps=2", "trainer.batch_tokens=128", "trainer.nproc=1"]
    with kernels():
        composed = composed_config([*given, "decoding.beam=1"], [])
        launch(inherit(composed, composed.hydra, None)[0], Job())
        translator = mtgraph.load(checkpoint(tmp_path, 2), device="cuda")
        assert translator.model.network.device.type == "cuda"
        assert translator.translate(sources) == expected
    tuned = weights(checkpoint(tmp_path, 2))
    assert all(tensor.any() for name, tensor in tuned.items() if name.endswith(lora.UP))
    assert any(name.endswith(lora.UP) for name in tuned)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["noam", "lamb", "muon optimizer.l2=0.1"])
@on_gpu
def test_the_device_skips_a_bad_step_by_itself(tmp_path, cache, optimizer):
    trainer = trainer_for(
        tmp_path, cache, *f"optimizer={optimizer}".split(), world=GPU, ema=True, **ONE_PASS
    )
    state = trainer.state

    def everything():
        parts = state.trained, state.average, pack_state(state.optimizer)[0]
        return torch.cat([tensor.flatten() for part in parts for tensor in part.values()]).cpu()

    with kernels(), closing(trainer.loader.shards(0, 0)) as shards:
        trainer.step(good := next(shards), 0.01)
        before = everything()
        state.network.target_embedding.register_hook(lambda gradient: gradient * math.nan)
        with never_waiting(uploads=1):
            trainer.step(next(shards), 0.01)
    assert torch.equal(everything(), before)
    trainer.sync_metrics()
    assert (state.stability.skipped, trainer.progress.total.tokens) == (1, good.global_tokens)


@pytest.mark.slow
def test_two_gpus_train_the_model_of_one_and_stop_together(tmp_path, cache, corpora):
    settings = SHORT_RUN | {"precision": "fp32", "dataset__path": str(corpora / "trees")}
    settings |= {"micro_batch_tokens": 96, "max_steps": 5, "log_every": 4}
    run(train_without_triton, tmp_path / "one", cache, settings)
    assert run_ranks(as_rank, tmp_path / "two", cache, settings, True) == [3, 3]
    run_ranks(as_rank, tmp_path / "two", cache, settings, False)
    assert results(tmp_path / "two")["processes"] == 2
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    one, two = (weights(checkpoint(tmp_path / name, 5)) for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=1e-4)
    for counts, micro_batches in run_ranks(counts_as_rank, tmp_path, cache):
        assert counts.waits.total() == 2 and counts.uploads.total() == micro_batches, counts


def train_without_triton(run_dir, cache, settings):
    with kernels():
        train(run_dir, cache, **settings)


def as_rank(me, run_dir, cache, settings, is_signalled):
    """The step at which it stopped, if rank 1 alone gets a signal during the second."""
    signals, step = Signals(me.number == 0), Trainer.step

    def signalled(trainer, *arguments):
        step(trainer, *arguments)
        if is_signalled and me.number == trainer.progress.step == 1:
            signals.receive(signal.SIGTERM)

    settings = settings | {"nproc": None}
    with kernels(), mock.patch.object(Trainer, "step", signalled):
        try:
            run_rank(configure(run_dir, cache, **settings), Job(), me, signals)
        except Stopped:
            assert not torch.distributed.is_initialized()
            return saved_steps(run_dir)[-1]
    return None


def counts_as_rank(me, run_dir, cache):
    with join(me) as world:
        assert world.device == torch.device("cuda", me.number)
        trainer = trainer_for(run_dir, cache, world=world, log_every=3, micro_batch_tokens=96)
        return counts_of_six_steps(trainer)
