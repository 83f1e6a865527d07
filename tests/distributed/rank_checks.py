"""Checks that every rank of a real process group runs."""

import math
import os
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from small_runs import limit_memory, trainer_for
from torch.nn.parallel import DistributedDataParallel

from mtgraph.config.model import ModelConfig
from mtgraph.data.windows import Window
from mtgraph.distributed.all_reduce import GradientBuffer
from mtgraph.distributed.world import join
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.model.transformer import Transformer
from mtgraph.training.trainer import seed_dropout

NO_DROPOUT = {"model__dropout": 0.0, "model__attention_dropout": 0.0}


def run_all(folder, cache, me):
    with join(me) as world:

        def trainer(**settings):
            return trainer_for(folder, cache, **{"world": world} | settings)

        checks = [equals_ddp, empty_shards, overlap, out_of_memory, non_finite]
        checks += [evaluation, muon, cores]
        return {check.__name__: world.gather(check(trainer, world)) for check in checks}


def shares_of_base_sent(me):
    """The share of the gradient's bytes that is on its way at two moments, with 8,000 pieces."""
    with join(me) as world:
        network = Transformer(ModelConfig(), Topology({"_target_": BUILT_IN["bpt"]}), 8000, 8000)
        gradients, shares = GradientBuffer(network.weights_in_backward_order(), world), {}

        def note(moment, _gradient):
            sent = gradients.buckets[: len(gradients.transfers)]
            shares[moment] = sum(bucket.gradients.nbytes for bucket in sent) / gradients.flat.nbytes

        network.encoder_norm.weight.register_hook(partial(note, "before the encoder"))
        network.target_embedding.register_hook(partial(note, "before the last gradient"))
        ids = np.arange(5, 12) + me.number
        gradients.backward(network(network.batch([Window([ids], [ids])])).sum(), is_last=True)
        gradients.all_reduce()
        return world.gather(shares)


def gradient(trainer):
    shard = next(trainer.loader.shards(0, 0))
    trainer.backward(shard.micro_batches, 1, 1 / shard.global_tokens)
    trainer.gradients.all_reduce()
    return trainer.gradients.flat


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def equals_ddp(trainer, world):
    theirs = trainer(micro_batch_tokens=36, label_smoothing=0.0)
    shard, network = next(theirs.loader.shards(0, 0)), theirs.state.network
    network.zero_grad(set_to_none=True)
    wrapped = DistributedDataParallel(network)
    for micro_batch in shard.micro_batches:
        seed_dropout(world.device, theirs.config.seed, 1, *micro_batch.place)
        with nullcontext() if micro_batch is shard.micro_batches[-1] else wrapped.no_sync():
            loss = -wrapped(micro_batch.batch).sum()
            (loss * world.size / shard.global_tokens).backward()
    expected = torch.cat([weight.grad.flatten() for weight in network.weights_in_backward_order()])
    return error(gradient(trainer(micro_batch_tokens=36, label_smoothing=0.0)), expected)


def empty_shards(trainer, _world):
    alone = gradient(trainer(world=None, micro_batch_tokens=192))
    return error(gradient(trainer(micro_batch_tokens=192)), alone)


def overlap(trainer, _world):
    """How many buckets were on their way before the last backward pass ended."""
    ours = trainer()
    sent, transfers = [], lambda: len(ours.gradients.transfers)
    ours.state.network.target_embedding.register_hook(lambda _: sent.append(transfers()))
    gradient(ours)
    return sent


def out_of_memory(trainer, world):
    ours = trainer(micro_batch_tokens=70, **NO_DROPOUT)
    limit_memory(ours.state.network, 25 if world.rank == 1 else 1000)
    return [error(gradient(ours), gradient(trainer(**NO_DROPOUT))), ours.has_split]


def non_finite(trainer, world):
    ours = trainer()
    before = torch.nn.utils.parameters_to_vector(ours.state.network.parameters())
    if world.rank == 2:
        ours.state.network.target_embedding.register_hook(lambda grad: grad * math.inf)
    ours.step(next(ours.loader.shards(0, 0)), 0.1)
    ours.sync_metrics()
    after = torch.nn.utils.parameters_to_vector(ours.state.network.parameters())
    return [ours.state.stability.skipped, torch.equal(before, after)]


def evaluation(trainer, _world):
    pair = trainer(), trainer(world=None)
    return [[one.score_dev(), one.validator.translate(one.data.test)] for one in pair]


def muon(trainer, _world):
    updates = []
    for one in trainer(optimizer__name="muon"), trainer(optimizer__name="muon", world=None):
        matrices = one.state.optimizer.param_groups[0]["params"]
        before = torch.nn.utils.parameters_to_vector(matrices)
        one.step(next(one.loader.shards(0, 0)), 0.1)
        updates.append(torch.nn.utils.parameters_to_vector(matrices) - before)
    return error(*updates)


def cores(_trainer, _world):
    return [sorted(os.sched_getaffinity(0)), torch.get_num_threads()]
