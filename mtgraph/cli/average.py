"""Write a model folder whose weights are the mean of a run's last checkpoints."""

from pathlib import Path

from mtgraph import storage
from mtgraph.cli.flags import Parser, add_trust, new_folder, positive
from mtgraph.errors import UserError
from mtgraph.model.folder import list_checkpoints


def main(arguments: list[str]) -> None:
    parser = Parser("average", __doc__, ["mtgraph average runs/news --last 5 -o averaged"])
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("--last", type=positive, default=5, metavar="N", help="checkpoints to average (default: 5)")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add_trust(parser)
    flags = parser.parse_args(arguments)
    output = new_folder(flags.output)

    from mtgraph.model.stored import average_weights, load_model, save_model

    chosen = list_checkpoints(flags.run)[-flags.last :]
    if len(chosen) < flags.last:
        remedy = f"Use --last {len(chosen)}." if chosen else "Name a run folder."
        raise UserError(f"{flags.run} has {len(chosen)} checkpoints, not {flags.last}. {remedy}")
    with storage.atomic_folder(output) as folder:
        save_model(folder, load_model(chosen[-1], flags.trust), average_weights(chosen))
    print(f"{flags.output} holds the mean of {', '.join(folder.name for folder in chosen)}.")
