"""Very small runs on a part of `toy`, in this process or as a user starts them."""

import functools
import json
import subprocess
import sys
import time
from copy import deepcopy

import torch
from safetensors.torch import load_file

from mtgraph.cli.hydra.compose import compose
from mtgraph.config.run import Job
from mtgraph.distributed.signals import Signals
from mtgraph.distributed.world import World
from mtgraph.training.launch import launch
from mtgraph.training.setup import set_up

SMALL = [
    *("model.encoder_layers=1", "model.decoder_layers=1", "model.dim=16", "model.ff_dim=32"),
    *("model.heads=2", "model.dropout=0.1", "model.attention_dropout=0.1"),
    *("trainer.batch_tokens=192", "trainer.micro_batch_tokens=48", "trainer.log_every=1"),
    *("optimizer.warmup_steps=20", "wandb.mode=disabled", "decoding.beam=1"),
    *("decoding.max_length_ratio=0", "trainer.ema=false"),
]


def small(cache, overrides):
    """Unless a dataset is named, the corpus that the `cache` fixture wrote."""
    corpus = ["dataset.name=custom", f"dataset.path={cache}/corpus", "dataset.vocab_size=500"]
    is_named = any(override.startswith("dataset=") for override in overrides)
    return [*SMALL, *([] if is_named else corpus), f"cache_dir={cache}", *overrides]


@functools.cache
def composed(cache, groups):
    return compose(small(cache, groups))


def configure(run_dir, cache, *groups, **settings):
    """Settings are named as `trainer__max_steps`; a bare name is the trainer's if it has it."""
    config = deepcopy(composed(cache, groups))
    config.run_dir = str(run_dir)
    for name, value in settings.items():
        section, _, key = name.rpartition("__")
        owner = config.trainer if hasattr(config.trainer, name) else config
        owner = getattr(config, section) if section else owner
        assert hasattr(owner, key), name
        setattr(owner, key, value)
    return config


def train(run_dir, cache, *groups, **settings):
    launch(configure(run_dir, cache, *groups, **settings), Job())
    return results(run_dir)


def trainer_for(run_dir, cache, *groups, world=None, **settings):
    (run_dir / "checkpoints").mkdir(exist_ok=True)
    return set_up(configure(run_dir, cache, *groups, **settings), world or World(), Signals(True))


def limit_memory(network, most_tokens):
    """Make larger micro-batches fail to allocate, when most of their backward pass is done."""
    tokens = []

    def allocate(_gradient):
        if tokens[-1] > most_tokens:
            torch.empty(2**60, dtype=torch.uint8)

    network.classifier_dropout.register_forward_pre_hook(lambda _, x: tokens.append(len(x[0])))
    network.target_embedding.register_hook(allocate)


def arguments(run_dir, cache, *overrides):
    return ["-m", "mtgraph", f"run_dir={run_dir}", *small(cache, overrides)]


def start(run_dir, cache, *overrides, launcher=(sys.executable,), **options):
    command = [*launcher, *arguments(run_dir, cache, *overrides)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def end(process, timeout=120):
    """The exit code and the messages."""
    try:
        messages = process.communicate(timeout=timeout)[1]
    finally:
        process.kill()
    return process.returncode, messages


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.02)


def results(run_dir):
    return json.loads((run_dir / "results.json").read_text())


def rows(run_dir, split="train"):
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if row["split"] == split]


def losses(run_dir):
    return [row["loss"] for row in rows(run_dir)]


def saved_steps(run_dir):
    return sorted(int(folder.name[5:]) for folder in run_dir.glob("checkpoints/step-*"))


def checkpoint(run_dir, step):
    return run_dir / "checkpoints" / f"step-{step:08d}"


def weights(folder):
    return load_file(folder / "model.safetensors")


def outcome(run_dir):
    """All that must not depend on interruptions."""
    last = checkpoint(run_dir, saved_steps(run_dir)[-1])
    files = [*sorted(last.glob("*.safetensors")), run_dir / "model/model.safetensors"]
    metrics = [
        {key: value for key, value in row.items() if "second" not in key}
        for row in rows(run_dir) + rows(run_dir, "dev")
    ]
    return metrics, [file.read_bytes() for file in [*files, *sorted(run_dir.glob("test*.hyp"))]]
