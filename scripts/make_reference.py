"""Writes docs/reference.md from the comments in mtgraph/config/ and the files in conf/.

    python scripts/make_reference.py

A key is explained by the comment above its field, or at the end of its line.
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from mtgraph.config import dataset, model
from mtgraph.config.checks import Role
from mtgraph.config.run import RunConfig, role_of
from mtgraph.graphs import limits

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference.md"
LIMITS = {
    "dataset": dataset.LIMITS,
    "model": model.MODEL_LIMITS,
    "decoding": model.DECODING_LIMITS,
    "graph": {key: most for key, (_, most) in limits.SETTINGS.items()},
}
NO_REAL_LIMIT = 10**15
OPENING = """\
# Reference of keys

<!-- Written by scripts/make_reference.py. Edit the comments in mtgraph/config/ and conf/. -->

`SECTION.KEY=VALUE` sets a key, and `GROUP=NAME` chooses one of the [groups' files](#groups). A
dataset, a recipe and `init_from` bring other defaults than these: `--cfg job` prints the values in
force. A key marked † may change when a run is [resumed](training.md#stop-and-resume). For a
command's flags, see `mtgraph COMMAND --help`.
"""


def explanations(section: type) -> dict[str, str]:
    """The comment of each field. It is empty for one that has none."""
    field = r"^((?:    # .*\n)*)    (\w+): .*?(?:  # (.*))?$"
    return {
        name: " ".join([*re.findall("# (.*)", above), beside]).strip()
        for above, name, beside in re.findall(field, inspect.getsource(section), re.MULTILINE)
    }


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |\n" for row in lines)


def shown(value: Any) -> str:
    """As it is typed in an override."""
    return value if isinstance(value, str) and value else json.dumps(value)


def key_rows(section: type, name: str = "") -> Iterator[list[str]]:
    defaults, texts = section(), explanations(section)
    if section is RunConfig:
        defaults.graph = "bpt"
    for field in fields(section):
        if is_dataclass(field.type):
            continue
        key, text = f"{name}.{field.name}".lstrip("."), texts[field.name]
        if not text:
            raise SystemExit(f"{key} has no explanation. Write a comment above its field.")
        if (most := LIMITS.get(name, {}).get(field.name, NO_REAL_LIMIT)) < NO_REAL_LIMIT:
            text += f" At most {most:,}."
        mark = "" if role_of(key) is Role.WEIGHTS else " †"
        yield [f"`{key}`{mark}", f"`{shown(getattr(defaults, field.name))}`", text]


def group_rows(folder: Path) -> Iterator[list[str]]:
    """Each file's opening comment, and its settings if it sets only its own section."""
    for file in sorted(folder.glob("*.yaml")):
        source = file.read_text("utf-8")
        opening = takewhile(lambda line: line.startswith("# "), source.splitlines())
        parts = [line[2:] for line in opening if "@package" not in line]
        settings = {} if "@package" in source else yaml.safe_load(source)
        for key, value in settings.items():
            if key not in ("defaults", "_target_", "name"):
                notes = re.findall(rf"^{key}: .* # (.*)", source, re.MULTILINE)
                if most := LIMITS["graph"].get(key) if folder.name == "graph" else None:
                    notes.append(f"at most {most:,}")
                parts.append(f"`{key}={shown(value)}`" + f" ({'; '.join(notes)})" * bool(notes))
        yield [f"`{file.stem}`", " ".join(parts)]


def page() -> str:
    header = ["Key", "Default", "Meaning"]
    parts = [OPENING, "## The run\n", table(header, key_rows(RunConfig))]
    for field in fields(RunConfig):
        if isinstance(field.type, type) and is_dataclass(field.type):
            parts += [f"## {field.name}\n", f"{inspect.getdoc(field.type)}\n"]
            parts.append(table(header, key_rows(field.type, field.name)))
    parts.append("## Groups\n")
    for group in ("dataset", "model", "graph", "loss", "optimizer", "cluster", "experiment"):
        parts.append(table([f"`{group}=`", "Brings"], group_rows(ROOT / "conf" / group)))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
