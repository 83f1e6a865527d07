"""The share of a training step that goes into building its batch and graphs, for each graph."""

import argparse
import time

from measuring import running_trainer

from mtgraph.cli.hydra.compose import compose
from mtgraph.cli.hydra.overrides import split_arguments

GRAPHS = "dense,bpt,dependency,repeats,bpt+dependency,bpt+repeats"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    example = "dataset=multi30k dataset.parser=en_core_web_sm"
    parser.add_argument("overrides", nargs="*", help=f"such as {example}")
    parser.add_argument("--graphs", default=GRAPHS, help=f"default: {GRAPHS}")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--warm-up", type=int, default=100, help="batches that fill the caches")
    flags = parser.parse_args()

    print("| Graph | Encoder edges a token | Building, ms | Whole step, ms | Share |")
    print("| --- | --- | --- | --- | --- |")
    for graph in flags.graphs.split(","):
        choice = "graph._target_" if "." in graph and "+" not in graph else "graph"
        config = compose(split_arguments([*flags.overrides, f"{choice}={graph}"])[1])
        building = learning = edges = tokens = 0.0
        with running_trainer(config) as trainer:
            # In the foreground also beside a GPU, where training builds in the background.
            shards = trainer.loader._build(0, 0)
            for step in range(flags.warm_up):
                shard = next(shards)
                if step < 2:  # The kernels are compiled in the first steps.
                    trainer.step(shard, 1e-4)
                    trainer.sync_metrics()
            for _ in range(flags.steps):
                started = time.perf_counter()
                shard = next(shards)
                built = time.perf_counter()
                trainer.step(shard, 1e-4)
                trainer.sync_metrics()
                building += built - started
                learning += time.perf_counter() - built
                for micro_batch in shard.micro_batches:
                    encoder = micro_batch.batch.source.graph
                    edges += len(getattr(encoder.edges, "listed", encoder.edges).sources)
                    tokens += encoder.tokens
        own, whole = (1000 * seconds / flags.steps for seconds in (building, building + learning))
        print(f"| `{graph}` | {edges / tokens:.1f} | {own:.1f} | {whole:.0f} | {own / whole:.1%} |")


if __name__ == "__main__":
    main()
