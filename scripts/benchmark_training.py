"""Training speed on Multi30k: against Sockeye, and as a share of the machine's matmul rate."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from measuring import (
    matmul_flops,
    onednn_flops,
    peer_task,
    ratios,
    run_peer,
    spread,
    training_speed,
)
from torch.utils.flop_counter import FlopCounterMode

from mtgraph.cli.hydra.compose import compose
from mtgraph.config.run import RunConfig
from mtgraph.data.prepare import PreparedData, prepare
from mtgraph.data.sampler import BatchPlan
from mtgraph.graphs.topology import Topology
from mtgraph.model.batch import make_batch
from mtgraph.model.transformer import Transformer

# Sockeye's optimizer, with no running average.
ADAM = ["dataset=multi30k", "optimizer=noam", "trainer.ema=false"]
WARM_UP = 4
# Sockeye's default, and narrower ones that spare it most padding.
BUCKET_WIDTHS = (8, 2)


def flops_per_token(config: RunConfig, data: PreparedData) -> float:
    """In the matrix products of one step's projections, forward and backward."""
    sizes = len(data.subwords.source), len(data.subwords.target)
    network = Transformer(config.model, Topology(config.graph), *sizes)
    size = config.trainer.batch_tokens
    spans = BatchPlan(data.train, 0, size, size, config.seed).epoch(0)[0].micro_batches[0]
    batch = make_batch(data.train.windows(spans), network.topology)
    # The counter does not know oneDNN's product.
    with torch.backends.mkldnn.flags(allow_tf32=None), FlopCounterMode(display=False) as counter:
        network(batch).total.backward()
    return counter.get_total_flops() / batch.target_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as dataset.path=DIR")
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    flags = parser.parse_args()
    limit = max(matmul_flops(), onednn_flops())
    configs = {
        (model, graph): compose([*ADAM, f"model={model}", f"graph={graph}", *flags.overrides])
        for model in ("tiny", "base")
        for graph in ("dense", "bpt")
    }
    tiny = configs["tiny", "bpt"]
    data = prepare(tiny.dataset, Path(tiny.cache_dir))

    speeds, sockeye = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        task = peer_task(tiny, data, Path(folder)) | {"warm_up": WARM_UP, "steps": flags.steps}
        for _ in range(flags.rounds):
            for width in BUCKET_WIDTHS:
                result = run_peer(flags.peers, "sockeye", task | {"bucket_width": width})
                sockeye[width].append(result["tokens_per_second"])
            for graph in ("dense", "bpt"):
                speed = training_speed(configs["tiny", graph], WARM_UP, flags.steps)
                speeds["tiny", graph].append(speed)
    for graph in ("dense", "bpt"):
        speeds["base", graph].append(training_speed(configs["base", graph], 1, 2))

    for width, theirs in sockeye.items():
        print(f"tiny, Sockeye with buckets of {width}: {spread(theirs, ',.0f')} target tokens/s")
    for (model, graph), own in speeds.items():
        share = median(own) * flops_per_token(configs[model, graph], data) / limit
        print(f"{model}, {graph}: {spread(own, ',.0f')}, {share:.0%} of the matmul limit")
        for width, theirs in sockeye.items() if model == "tiny" else []:
            print(f"  {ratios(own, theirs)} times Sockeye with buckets of {width}")


if __name__ == "__main__":
    main()
