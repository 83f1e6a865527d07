"""Turns what users type into Hydra's override grammar, and refuses keys that do not exist."""

import logging
import os
import re
from dataclasses import fields, is_dataclass
from itertools import count
from pathlib import Path
from typing import Any, get_args, get_origin

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from mtgraph.cli.hydra import GROUPS
from mtgraph.cli.hydra.repeat import REPEATED, offer_run
from mtgraph.config.run import RunConfig
from mtgraph.errors import UserError, suggest
from mtgraph.redaction import ADDRESS, redact

log = logging.getLogger(__name__)
FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
FLAGS_WITH_VALUE = (
    *("--cfg", "-c", "--package", "-p", "--info", "-i"),
    *("--config-name", "-cn", *FOLDER_FLAGS),
)
# Folders that we make. Their names are never swept over or filled in.
WRITTEN_PATHS = ("run_dir", "cache_dir")
CONCEALED = "MTGRAPH_ADDRESS_"
# Text that Hydra's grammar reads as it stands.
PLAIN_TEXT = re.compile(r"[A-Za-z_/.][\w./-]*", re.ASCII)


def schema_keys(section: Any = RunConfig, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    keys: dict[str, Any] = {}
    for field in fields(section):
        if is_dataclass(field.type):
            keys |= schema_keys(field.type, f"{prefix}{field.name}.")
        else:
            keys[prefix + field.name] = field.type
    return keys


def split_arguments(arguments: list[str], is_quiet: bool = False) -> tuple[list[str], list[str]]:
    """Hydra's flags, which may stand anywhere, and the overrides, ready for its parser."""
    flags: list[str] = []
    overrides: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = previous in FLAGS_WITH_VALUE and "=" not in argument
        (flags if argument.startswith("-") or is_value else overrides).append(argument)
    keys = [key_of(override) for override in overrides]
    if "graph._target_" in keys and "graph" not in keys:
        overrides.append("graph=custom")
    last = dict(zip(keys, overrides, strict=False))
    for override in [] if is_quiet else overrides:
        if override != (winner := last.get(key_of(override), override)) and "=" in override:
            log.warning(redact(f"{override} is replaced by the later {winner}."))
    has_optimizer = "optimizer._target_" in keys or any(
        key in ("optimizer", "experiment") for key in keys
    )
    return flags, [_rewrite(o, is_sweep(flags), has_optimizer) for o in overrides]


def with_run_config(flags: list[str], overrides: list[str]) -> list[str]:
    """If the flags name a run's folder as that of the config, flags that take its config.yaml."""
    folder = flag_value(flags, *FOLDER_FLAGS[:2]) or flag_value(flags, *FOLDER_FLAGS[2:])
    is_main = flag_value(flags, "--config-name", "-cn") in (None, "config", "config.yaml")
    if not (folder and is_main and offer_run(folder, [*map(key_of, overrides)], is_sweep(flags))):
        return flags
    replaced = (*FOLDER_FLAGS, "--config-name", "-cn")
    pairs = zip(["", *flags], flags, strict=False)
    rest = [f for before, f in pairs if before not in replaced and key_of(f) not in replaced]
    return [*rest, f"--config-name={REPEATED}"]


def conceal_addresses(overrides: list[str]) -> list[str]:
    """Move each address's login and query into the environment, which sbatch passes on.

    Hydra prints a failed job's overrides, and submitit stores them in its files.
    """
    numbers = count()

    def concealed(address: re.Match[str]) -> str:
        text = address[0]
        for part in filter(None, (address["login"], address["query"])):
            if "${" not in part and "\\" not in part:
                os.environ[name := f"{CONCEALED}{next(numbers)}"] = part
                text = text.replace(part, f"${{oc.env:{name}}}")
        return text

    return [ADDRESS.sub(concealed, override) for override in overrides]


def reveal_addresses(override: str) -> str:
    return re.sub(rf"\$\{{oc\.env:({CONCEALED}\d+)\}}", lambda m: os.environ[m[1]], override)


def flag_value(flags: list[str], *names: str) -> str | None:
    words = [word for flag in flags for word in flag.split("=", 1)]
    values = [words[i + 1] for i, word in enumerate(words[:-1]) if word in names]
    if len(set(values)) > 1:
        raise UserError(f"{names[0]} is given twice, and takes one value. Leave out one.")
    return values[0] if values else None


def is_sweep(flags: list[str]) -> bool:
    return "-m" in flags or "--multirun" in flags


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(text: str) -> str:
    return text if PLAIN_TEXT.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()


def as_override(key: str, value: Any) -> str:
    return f"++{key}={_written(value)}"


def _written(value: Any) -> str:
    """In Hydra's grammar, whose keys have no quotes."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_written(own)}' for key, own in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_written, value))}]"
    return quote(value) if isinstance(value, str) else "null" if value is None else repr(value)


def _rewrite(override: str, sweep: bool, may_be_own_optimizer: bool) -> str:
    if key_of(override) == "finetune.prompt":
        override = override.replace("\n", r"\n")  # A prompt reads both alike.
    written, equals, value = override.partition("=")
    key, known = key_of(override), schema_keys()
    if override.startswith("~"):
        return override
    if not equals:
        raise UserError(f"{override} has no value. Write KEY=VALUE, with no space around the =.")
    if "".join(override.splitlines()) != override and not key.startswith("hydra.launcher.setup"):
        raise UserError(f"The value of {key} has a line break. Write it on one line.")
    if key.startswith("hydra"):
        is_folder = key in ("hydra.run.dir", "hydra.sweep.dir")
        return f"{written}={_as_text(value, False)}" if is_folder else override

    if key == "graph":
        offer_unions(value)
    if key == "loss":  # Hydra takes no null for a group.
        value = re.sub(r"(?<![^,])null(?![^,])", "cross_entropy", value)
    if key in GROUPS and not value.startswith("{"):
        written = key
    elif any(f"{key}.".startswith(f"{name}.") for name in _open_keys(known)):
        written = f"++{key}"  # The schema does not list these. What reads them checks them.
    elif key in known:
        written = key
    elif may_be_own_optimizer and key.startswith("optimizer."):
        written = (
            f"++{key}"  # Perhaps a setting of optimizer._target_. If not, it is refused later.
        )
    else:
        raise UserError(f"{key} is not a config key. {_nearest_key(key, [*known, *GROUPS])}")

    is_list = get_origin(known.get(key)) is list
    types = () if is_list else get_args(known.get(key)) or (known.get(key),)
    if is_list and not value.startswith(("[", "$")):
        value = f"[{','.join(map(quote, value.split(',')))}]"
    elif key in known and types and set(types) <= {str, type(None)}:
        _check_interpolation(key, value)
        value = _as_text(value, sweep and key not in WRITTEN_PATHS)
    elif int in types:
        value = ",".join(map(_as_whole_number, value.split(",")))
    try:
        is_several = OverridesParser.create().parse_override(f"x={value}").is_sweep_override()
    except HydraException:
        if is_list:  # Such as [a*,https://b?c], whose members Hydra wants quoted.
            members = (member.strip() for member in value.strip("[]").split(","))
            return f"{written}=[{','.join(_as_text(member, False) for member in members)}]"
        return f"{written}={quote(value)}"
    if is_several and not sweep:
        raise UserError(f"{override} has several values. Add -m to sweep over them.")
    return f"{written}={value}"


def offer_unions(choices: str) -> None:
    """Make each A+B in `choices` a choice of the group `graph`, as if it had a file."""
    for name in re.findall(r"[\w.]*\+[\w.+]*", choices):
        union = {"_target_": "mtgraph.graphs.union", "of": name.split("+")}
        ConfigStore.instance().store(name, union, group="graph")


def _open_keys(known: dict[str, Any]) -> list[str]:
    return [key for key, kind in known.items() if kind is Any or "dict" in str(kind)]


def _nearest_key(key: str, known: list[str]) -> str:
    known = [*known, "graph.k"]
    name = key.rpartition(".")[2]
    if elsewhere := [other for other in known if other.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    hint = suggest(key, known)
    return hint if hint.endswith("?") else "`mtgraph --cfg job` lists the keys."


def _check_interpolation(key: str, value: str) -> None:
    """Hydra fills in ${seed} and the like. A resolver such as ${oc.env:HOME} is surely meant so."""
    is_literal = key in WRITTEN_PATHS or ("${" in value and Path(value).expanduser().exists())
    if is_literal and re.search(r"\$\{(?![\w.]+:)", value):
        raise UserError(
            f"{key}={value} would be rewritten, since Hydra fills in ${{...}}. Choose a name "
            "without it. The jobs of a sweep get numbered folders within run_dir."
        )


def _as_text(value: str, sweep: bool) -> str:
    if value.startswith(("'", '"')) or (sweep and value.startswith("choice(")):
        return value
    if sweep and not Path(value).expanduser().exists():
        return ",".join(map(quote, value.split(",")))
    return quote(value)


def _as_whole_number(value: str) -> str:
    """Hydra refuses 1e5 for a whole number."""
    is_scientific = re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value)
    return str(int(float(value))) if is_scientific and float(value).is_integer() else value
