"""Training speed, by default on Multi30k.

A CPU compares `tiny` with Sockeye, and with the machine's matmul rate. A GPU compares `big` in bf16
with torch.nn.Transformer. To rehearse that anywhere: --against torch --model micro --tokens 256
"""

import argparse
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from statistics import median

import torch
from measuring import (
    matmul_limits,
    peer_task,
    ratios,
    run_peer,
    running_trainer,
    speed_of_steps,
    spread,
    training_speed,
)
from torch.utils.flop_counter import FlopCounterMode
from torch_baseline import Baseline, Padded

from mtgraph.cli.hydra.compose import compose
from mtgraph.config.run import RunConfig
from mtgraph.data.prepare import PreparedData, prepare
from mtgraph.data.sampler import BatchPlan
from mtgraph.graphs.topology import Topology
from mtgraph.model.transformer import Transformer
from mtgraph.training.objective import cross_entropy

# Sockeye's optimizer, with no running average.
ADAM = ["dataset=multi30k", "optimizer=noam", "trainer.ema=false"]
WARM_UP = 4
# Sockeye's default, and narrower ones that spare it most padding.
BUCKET_WIDTHS = (8, 2)
# The first is the very model that torch.nn.Transformer is.
AGAINST_TORCH = {
    "dense, absolute positions": ["graph=dense", "model.positions=absolute"],
    "dense": ["graph=dense"],
    "bpt": ["graph=bpt"],
}


def flops_per_token(config: RunConfig, data: PreparedData) -> float:
    """In the matmuls of one step's projections, forward and backward."""
    sizes = len(data.subwords.source), len(data.subwords.target)
    network = Transformer(config.model, Topology(config.graph), *sizes)
    size = config.trainer.batch_tokens
    spans = BatchPlan(data.train, 0, size, size, config.seed).epoch(0)[0].micro_batches[0]
    batch = network.batch(data.train.windows(spans))
    with FlopCounterMode(display=False) as counter:  # The network has none of our kernels.
        cross_entropy(network, batch).total.backward()
    return counter.get_total_flops() / batch.target_tokens


def against_torch(flags: argparse.Namespace) -> None:
    sizes = [f"trainer.batch_tokens={flags.tokens * flags.micro_batches}"]
    sizes += [f"trainer.micro_batch_tokens={flags.tokens}", f"model={flags.model}"]
    common = [*ADAM, *sizes, "trainer.precision=bf16"]
    with ExitStack() as stack:
        ours = {}
        for name, settings in AGAINST_TORCH.items():
            config = compose([*common, *settings, *flags.overrides])
            trainer = stack.enter_context(running_trainer(config))
            ours[name] = trainer, stack.enter_context(closing(trainer.loader.shards(0, 0)))
        data, device = trainer.data, trainer.world.device
        warnings.filterwarnings("ignore", "enable_nested_tensor")  # They serve only inference.
        baseline = Baseline(config, data, device, trainer.precision)
        batches = baseline.batches(flags.steps)
        theirs, speeds = [], defaultdict(list)
        for _ in range(1 + flags.rounds):  # The first compiles kernels and fills caches.
            theirs.append(baseline_speed(baseline, batches))
            for name, (trainer, shards) in ours.items():
                speeds[name].append(speed_of_steps(trainer, shards, flags.steps))

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    print(
        f"{flags.model} in {trainer.precision} on {hardware}; {config.trainer.batch_tokens:,} "
        f"target tokens a step, {data.train.target.lengths.mean() + 1:.0f} a sentence, "
        f"{len(data.subwords.target):,} pieces"
    )
    real = sum(batch.target_tokens for step in batches for batch in step)
    padded = sum(batch.target[:, 1:].numel() for step in batches for batch in step)
    print(
        f"torch.nn.Transformer: {spread(theirs[1:], ',.0f')} target tokens/s, "
        f"with {1 - real / padded:.0%} padding"
    )
    for name, own in speeds.items():
        times = ratios(own[1:], theirs[1:])
        print(f"{name}: {spread(own[1:], ',.0f')}, {times} times torch.nn.Transformer")


def baseline_speed(baseline: Baseline, batches: list[list[Padded]]) -> float:
    started = time.perf_counter()
    tokens = sum(map(baseline.step, batches))
    if baseline.device.type == "cuda":
        torch.cuda.synchronize()
    return tokens / (time.perf_counter() - started)


def against_sockeye(flags: argparse.Namespace) -> None:
    limits = matmul_limits()
    configs = {}
    for case in product(("tiny", "base"), limits, ("dense", "bpt")):
        settings = "model={} trainer.precision={} graph={}".format(*case).split()
        configs[case] = compose([*ADAM, *settings, *flags.overrides])
    tiny = configs["tiny", "fp32", "bpt"]
    data = prepare(tiny.dataset, Path(tiny.cache_dir))

    speeds, sockeye = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        task = peer_task(tiny, data, Path(folder)) | {"warm_up": WARM_UP, "steps": flags.steps}
        for _ in range(flags.rounds):
            for width in BUCKET_WIDTHS:
                result = run_peer(flags.peers, "sockeye", task | {"bucket_width": width})
                sockeye[width].append(result["tokens_per_second"])
            for case in product(["tiny"], limits, ("dense", "bpt")):
                speeds[case].append(training_speed(configs[case], WARM_UP, flags.steps))
    for case in product(["base"], limits, ("dense", "bpt")):
        speeds[case].append(training_speed(configs[case], 1, 2))

    for width, theirs in sockeye.items():
        print(f"tiny, Sockeye with buckets of {width}: {spread(theirs, ',.0f')} target tokens/s")
    for case, own in speeds.items():
        model, precision, graph = case
        share = median(own) * flops_per_token(configs[case], data) / limits[precision]
        print(f"{', '.join(case)}: {spread(own, ',.0f')}, {share:.0%} of the matmul limit")
        for width, theirs in sockeye.items() if model == "tiny" else []:
            print(f"  {ratios(own, theirs)} times Sockeye with buckets of {width}")
        if graph == "bpt":
            print(f"  {ratios(own, speeds[model, precision, 'dense'])} times dense")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as dataset.path=DIR")
    default = "torch" if torch.cuda.is_available() else "sockeye"
    parser.add_argument("--against", choices=["sockeye", "torch"], default=default)
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    sizes = parser.add_argument_group("against torch")
    sizes.add_argument("--model", default="big")
    sizes.add_argument("--tokens", type=int, default=4096, help="target tokens a micro-batch")
    sizes.add_argument("--micro-batches", type=int, default=2, help="in a step")
    flags = parser.parse_args()
    (against_torch if flags.against == "torch" else against_sockeye)(flags)


if __name__ == "__main__":
    main()
