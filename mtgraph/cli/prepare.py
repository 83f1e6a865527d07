"""usage: mtgraph prepare [KEY=VALUE...]

Download and encode a corpus, and print what is in it. The keys are those of training.
"""

from pathlib import Path

from mtgraph.cli.hydra.compose import compose, expand
from mtgraph.cli.hydra.overrides import split_arguments
from mtgraph.errors import UserError

FLAGS = ("-m", "--multirun", "--config-dir", "-cd", "--config-name", "-cn")


def main(arguments: list[str]) -> None:
    flags, overrides = split_arguments(arguments)
    if "-h" in flags or "--help" in flags:
        print(__doc__)
        return
    for flag in flags:
        if flag.startswith("-") and flag.partition("=")[0] not in FLAGS:
            raise UserError(f"prepare has no flag {flag}. Write KEY=VALUE, as in dataset=wmt.")
    configs = [compose(job, flags) for job in expand(overrides)]

    from mtgraph.data.prepare import prepare

    for config in configs:
        print(prepare(config.dataset, Path(config.cache_dir)).table())
