"""Show a model's step, scores, config and parameters, without building it."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import yaml

from mtgraph import storage
from mtgraph.cli.flags import Parser
from mtgraph.model import folder as stored

Shapes = list[tuple[list[str], list[int]]]


def main(arguments: list[str]) -> None:
    parser = Parser("inspect", __doc__, ["mtgraph inspect runs/news"])
    parser.add_argument("run", type=Path, metavar="RUN", help="a run, checkpoint or model folder")
    folder = stored.find_model(parser.parse_args(arguments).run)
    description = stored.read_description(folder)
    weights = stored.weight_shapes(folder)
    names = sorted(weights, key=lambda name: [part.zfill(4) for part in name.split(".")])
    shapes = [(name.split("."), weights[name]) for name in names]

    print(f"{folder}\n")
    # Of a model with several directions, the two languages are only those of the first.
    for key in ["source_lang", "target_lang"] if description.get("pairs") else ["pairs"]:
        description.pop(key, None)
    description.pop("crc32", None)
    if description.pop("partial", None):
        print(f"Only the trained weights are here. The rest are in the run's {stored.FROZEN}.\n")
    print(yaml.safe_dump(description | _scores(folder), sort_keys=False, allow_unicode=True))
    print(*_tree(shapes, ""), sep="\n")
    print(f"{'parameters':<56}{_count(shapes):>14,}")


def _scores(folder: Path) -> dict:
    """A checkpoint's own record, or for a run's model the results beside it."""
    if (folder / stored.TRAINING_RECORD).is_file():
        progress = storage.read_json(folder / stored.TRAINING_RECORD, stored.FORMAT_VERSION)
        return {key: progress["progress"][key] for key in ("step", "latest_dev", "best_dev")}
    if folder.name == "model" and (folder.parent / stored.RESULTS).is_file():
        results = stored.read_results(folder.parent)
        return {key: results[key] for key in ("steps", "model_steps", "dev", "test")}
    return {}


def _tree(shapes: Shapes, indent: str) -> Iterator[str]:
    for name, group in groupby(shapes, key=lambda entry: entry[0][0]):
        members = [(path[1:], shape) for path, shape in group]
        path, shape = members[0]
        if len(members) == 1:
            label, size = indent + ".".join([name, *path]), " × ".join(map(str, shape))
            yield f"{label:<40}{size:>16}{_count(members):>14,}"
        else:
            yield f"{indent + name:<56}{_count(members):>14,}"
            yield from _tree(members, indent + "  ")


def _count(shapes: Shapes) -> int:
    return sum(math.prod(shape) for _, shape in shapes)
