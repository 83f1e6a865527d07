import errno
import os
import shutil
import signal
from pathlib import Path

import filelock
import pytest
import torch
from small_runs import (
    checkpoint,
    configure,
    outcome,
    rows,
    saved_steps,
    train,
    trainer_for,
    weights,
)

from mtgraph.config.run import Job
from mtgraph.distributed.signals import Stopped
from mtgraph.errors import UserError
from mtgraph.runs import folder as run_folder
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.training import setup
from mtgraph.training.launch import launch
from mtgraph.training.trainer import Trainer
from mtgraph.training.validation import Validator

SCHEDULE = {"max_steps": 14, "log_every": 2, "save_every": 4, "eval_every": 6}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, cache, **SCHEDULE)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def flip_a_bit(path):
    """In JSON, that of a digit, so that it still parses."""
    content = bytearray(path.read_bytes())
    place = content.rindex(b"1", 0, -30) if path.suffix == ".json" else -20
    content[place] ^= 2
    path.write_bytes(content)


def signal_in(monkeypatch, owner, method, call, number):
    original, calls = getattr(owner, method), iter(range(1, 10**6))

    def signalling(*arguments, **options):
        if next(calls) == call:
            os.kill(os.getpid(), number)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, signalling)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("noam", {"precision": "fp16", "clip_percentile": 50}),
        ("muon", {"ema": True}),
        ("lamb", {"optimizer__warmup_steps": 3, "optimizer__decay_steps": 20}),
    ],
)
def test_resumed_run_matches_uninterrupted_run(tmp_path, cache, optimizer, settings):
    settings, group = SCHEDULE | settings, f"optimizer={optimizer}"
    train(tmp_path / "whole", cache, group, **settings)
    train(tmp_path / "parts", cache, group, **settings | {"max_steps": 11})
    train(tmp_path / "parts", cache, group, **settings)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_run_that_reached_max_epochs_goes_on_with_the_next(tmp_path, cache, finished, messages):
    first = train(tmp_path, cache, max_epochs=1, **SCHEDULE)
    assert (first["epochs"], first["ended_by"]) == (1, "trainer.max_epochs")
    train(tmp_path, cache, **SCHEDULE)
    assert "stale" not in messages.text
    assert outcome(tmp_path) == outcome(finished)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR2])
def test_signal_saves_at_the_next_step_boundary(tmp_path, cache, finished, monkeypatch, number):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    signal_in(monkeypatch, Trainer, "step", 7, number)
    with pytest.raises(Stopped) as stop:
        train(tmp_path, cache, **SCHEDULE)
    assert (stop.value.code, saved_steps(tmp_path)[-1]) == (128 + number, 7)
    assert (tmp_path / "model/model.safetensors").exists()
    train(tmp_path, cache, **SCHEDULE)
    assert outcome(tmp_path) == outcome(finished)


def test_evaluation_cut_short_by_a_signal_is_made_up_for(tmp_path, cache, finished, monkeypatch):
    signal_in(monkeypatch, Validator, "_own_translations", 1, signal.SIGTERM)
    with pytest.raises(Stopped):
        train(tmp_path, cache, **SCHEDULE)
    assert (saved_steps(tmp_path)[-1], rows(tmp_path, "dev")) == (6, [])
    train(tmp_path, cache, **SCHEDULE)
    assert outcome(tmp_path) == outcome(finished)


@pytest.mark.parametrize(
    ("name", "size"), [("training.safetensors", 999), ("training.json", 0), ("joint.spm", 10)]
)
def test_truncated_checkpoint_is_skipped(copy, cache, finished, messages, name, size):
    os.truncate(checkpoint(copy, 14) / name, size)
    train(copy, cache, **SCHEDULE)
    assert "Skipping the damaged checkpoint step-00000014" in messages.text
    assert "Resuming from step 12" in messages.text
    assert outcome(copy) == outcome(finished)


def test_empty_checkpoint_folder_is_skipped(copy, cache, messages):
    checkpoint(copy, 15).mkdir()
    assert train(copy, cache, **SCHEDULE)["steps"] == 14
    assert "Skipping the damaged checkpoint step-00000015" in messages.text


def test_full_disk_leaves_the_earlier_checkpoints_whole(copy, cache, monkeypatch):
    def fill_up(path, mode="r", *arguments, **options):
        if "training.safetensors" in path.name and mode == "wb":
            path.write_text("cut short")
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *arguments, **options)

    before, real_open = files(copy / "checkpoints"), Path.open
    monkeypatch.setattr(Path, "open", fill_up)
    with pytest.raises(UserError, match=r"No space left.*Make room"):
        train(copy, cache, **SCHEDULE | {"max_steps": 20})
    assert files(copy / "checkpoints") == before


def test_finished_run_says_so_and_changes_nothing(copy, cache, messages):
    before = files(copy)
    train(copy, cache, **SCHEDULE)
    assert "is finished: it reached trainer.max_steps at step 14" in messages.text
    assert files(copy) == before


def test_finished_run_is_scored_again_for_other_decoding_settings(copy, cache):
    before = files(copy / "checkpoints")
    assert train(copy, cache, decoding__beam=2, **SCHEDULE)["decoding"]["beam"] == 2
    assert files(copy / "checkpoints") == before
    assert [row["step"] for row in rows(copy, "dev")] == [6, 12, 14]


def test_changed_model_and_data_are_refused_by_key(copy, cache):
    before = files(copy)
    with pytest.raises(UserError) as refusal:
        train(copy, cache, model__dim=32, dataset__max_length=99, seed=2, **SCHEDULE)
    for line in ("model.dim was 16, and is now 32", "dataset.max_length was 256", "seed was 1"):
        assert line in str(refusal.value)
    assert files(copy) == before


def test_corpus_may_move_but_not_change(tmp_path, cache, monkeypatch):
    def run(folder, steps):
        settings = {"dataset__path": str(tmp_path / folder), "dataset__vocab_size": 300}
        return train(tmp_path / "run", cache, max_steps=steps, **settings)

    (tmp_path / "old").mkdir()
    for name in ("train.en", "train.de", "dev.en", "dev.de"):
        (tmp_path / "old" / name).write_text("".join(f"{name} line {n}\n" for n in range(30)))
    assert run("old", 1)["test"] is None
    (tmp_path / "old").rename(tmp_path / "new")
    assert run("new", 2)["steps"] == 2

    # As if another release of sentencepiece had filled a new cache.
    prepare, own = setup.prepare, Subwords.load(tmp_path / "run/model")
    train(tmp_path / "toy", cache, max_steps=1)
    other = Subwords.load(tmp_path / "toy/model")
    with monkeypatch.context() as patch:
        patch.setattr(setup, "prepare", lambda c, d, given, _: prepare(c, d, given or other))
        assert run("new", 3)["steps"] == 3
    assert Subwords.load(tmp_path / "run/model").fingerprint == own.fingerprint

    (tmp_path / "new/train.de").write_text("another line\n" * 30)
    with pytest.raises(UserError, match="other text"):
        run("new", 4)


@pytest.mark.parametrize("job", ["", pytest.param("of a sweep", marks=pytest.mark.slow)])
def test_a_second_command_leaves_a_live_run_untouched(copy, cache, monkeypatch, job):
    monkeypatch.setattr(run_folder, "LOCK_SECONDS", 0)
    (copy / "results.json").unlink()
    before = files(copy)
    with filelock.FileLock(copy / ".lock"), pytest.raises(UserError, match="Another live run"):
        launch(configure(copy, cache, **SCHEDULE), Job(name=job))
    assert files(copy) == before


def test_model_without_checkpoints_is_not_overwritten(copy, cache):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(UserError, match="no whole checkpoint"):
        train(copy, cache, **SCHEDULE)


@pytest.mark.parametrize("is_finished", [True, False])
def test_run_with_only_damaged_checkpoints_is_not_overwritten(copy, cache, is_finished):
    if not is_finished:
        (copy / "results.json").unlink()
    for path in copy.glob("checkpoints/*/training.safetensors"):
        path.unlink()
    with pytest.raises(UserError, match="no whole checkpoint"):
        train(copy, cache, **SCHEDULE)


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "training.safetensors", "training.json", "config.json", "joint.spm"],
)
def test_a_checkpoint_damaged_at_the_same_size_gives_way(copy, cache, finished, messages, name):
    flip_a_bit(checkpoint(copy, 14) / name)
    train(copy, cache, **SCHEDULE)
    assert "Skipping the damaged checkpoint step-00000014" in messages.text
    assert outcome(copy) == outcome(finished)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda run: flip_a_bit(run / "model/model.safetensors"),
        lambda run: flip_a_bit(run / "model/config.json"),
        lambda run: (run / "model/joint.spm").unlink(),
        lambda run: shutil.rmtree(run / "model"),
        lambda run: shutil.copy(checkpoint(run, 4) / "model.safetensors", run / "model"),
    ],
)
def test_a_broken_or_stale_model_is_made_again(copy, cache, messages, spoil):
    before = files(copy)
    spoil(copy)
    train(copy, cache, **SCHEDULE)
    assert "made again from the checkpoints" in messages.text
    assert files(copy) == before


def test_an_unfinished_runs_model_is_mended_as_it_goes_on(copy, cache, monkeypatch):
    flip_a_bit(copy / "model/model.safetensors")
    (copy / "results.json").unlink()
    signal_in(monkeypatch, Trainer, "step", 1, signal.SIGTERM)
    with pytest.raises(Stopped):
        train(copy, cache, **SCHEDULE | {"max_steps": 20})
    best = max(rows(copy, "dev"), key=lambda row: (row["bleu"], -row["nll"]))["step"]
    torch.testing.assert_close(weights(copy / "model"), weights(checkpoint(copy, best)))


def test_changed_translations_are_made_again(copy, cache, finished):
    flip_a_bit(copy / "test.hyp")
    train(copy, cache, **SCHEDULE)
    assert outcome(copy) == outcome(finished)


def test_old_results_stay_until_the_new_ones_are_whole(copy, cache, monkeypatch):
    names = "results.json", "test.hyp", "config.yaml", "model/config.json"
    before = [(copy / name).read_bytes() for name in names]
    signal_in(monkeypatch, Validator, "translate", 1, signal.SIGTERM)
    with pytest.raises(Stopped):
        train(copy, cache, decoding__beam=2, **SCHEDULE)
    assert [(copy / name).read_bytes() for name in names] == before


def test_a_signal_ends_an_evaluation_at_the_next_layer(tmp_path, cache, monkeypatch):
    trainer, calls = trainer_for(tmp_path, cache), []
    layer = trainer.eval_model.network.decoder_layers[0]
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert trainer.validator.evaluate(trainer.data.dev) is not None
    total, calls[:] = len(calls), []
    assert trainer.validator.evaluate(trainer.data.dev, lambda: len(calls) >= total - 3) is None
    assert len(calls) == total - 3
