"""usage: mtgraph prepare [KEY=VALUE...]

Download and encode a corpus, and print what is in it. The keys are those of training.
"""

from pathlib import Path

from mtgraph.cli.compose import compose, expand
from mtgraph.cli.overrides import split_arguments


def main(arguments: list[str]) -> None:
    flags, overrides = split_arguments(arguments)
    if "-h" in flags or "--help" in flags:
        print(__doc__)
        return
    if "--cfg" in flags or "-c" in flags:
        from mtgraph.cli import train

        train.main(arguments)
        return
    configs = [compose(job, flags) for job in expand(overrides)]

    from mtgraph.data.prepare import prepare

    for config in configs:
        print(prepare(config.dataset, Path(config.cache_dir)).table())
