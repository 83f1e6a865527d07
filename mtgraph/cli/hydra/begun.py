"""A run that has begun keeps its own settings, whatever today's defaults and recipes say.

What the user chooses is never replaced, so a choice that differs is still refused.
"""

import json
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from mtgraph.cli.hydra import CONF, GROUPS
from mtgraph.cli.hydra.compose import expand
from mtgraph.cli.hydra.inherit import explicit_keys
from mtgraph.cli.hydra.overrides import flag_value, key_of, split_arguments
from mtgraph.cli.hydra.repeat import REPEATED
from mtgraph.config.checks import Role
from mtgraph.config.run import OWN_PARTS, RunConfig, dotted, role_of
from mtgraph.errors import UserError
from mtgraph.migrations import FORMER_VALUES
from mtgraph.model.folder import read_config
from mtgraph.redaction import redacted
from mtgraph.runs import checkpoints
from mtgraph.runs.folder import last_start

# The checkpoint keeps the precision, the hardware decides on sharding, and stored text never
# decides which code is run.
NEVER_KEPT = (
    *("trainer.precision", "trainer.sharding", "trainer.shard_size", "cluster"),
    *("graph._target_", "graph.of", *OWN_PARTS),
)


def chosen_keys(composed: DictConfig, hydra: Any) -> set[str]:
    """The dotted keys that the command sets, and the keys and groups of the user's own files."""
    if hydra.job.config_name == REPEATED:
        return {*dotted(asdict(RunConfig())), "graph"}
    typed = [override for override in hydra.overrides.task if key_of(override) not in GROUPS]
    sources = [s for s in hydra.runtime.config_sources if s.schema == "file"]
    theirs = [{"schema": "file", "path": s.path} for s in sources if Path(s.path) != CONF]
    runtime = {"config_sources": theirs, "choices": dict(hydra.runtime.choices)}
    job = {"config_name": hydra.job.config_name}
    only = OmegaConf.create({"overrides": {"task": typed}, "runtime": runtime, "job": job})
    keys = explicit_keys(only, CONF)
    for source in theirs:  # For init_from, even a dataset of the user's holds only defaults.
        with suppress(OSError):
            path = Path(source["path"], "dataset", f"{hydra.runtime.choices.get('dataset')}.yaml")
            content = yaml.safe_load(text := path.read_text("utf-8-sig")) or {}
            keys |= dotted(content if "_global_" in text else {"dataset": content}).keys()
    # Typed or not, `auto` leaves the choice open.
    return keys - {"model.spans"} if composed.model.spans == "auto" else keys


def own_settings(
    run_dir: Path, config: RunConfig, chosen: set[str], command: str, number: int
) -> dict[str, Any]:
    """By dotted key, where the run differs from `config` only because our defaults have changed.

    chosen: the keys that the user sets. number: which of the jobs of `command` the run is.
    """
    if not (record := checkpoints.newest_record(run_dir)):
        return {}
    stored, start = record["identity"], last_start(run_dir)
    with suppress(UserError):
        stored = dotted(read_config(run_dir)) | stored
    now = json.loads(json.dumps(dotted(asdict(config))))
    keys: Iterable[str] = FORMER_VALUES  # For a run that has lost the record of its command.
    if before := _choices(start.get("command", ""), number):
        is_same = before[0] == (_choices(command, number) or [None])[0]
        keys = now if is_same else []
        # To leave out what was chosen is a choice too. But open spans are always the run's.
        chosen = chosen | {*before[1], *start.get("chosen", [])} - {"model.spans"}
    # A group that the user's file chooses may have been edited there.
    groups = chosen & {*GROUPS}
    kept = {
        key: stored[key]
        for key in (*keys, "model.spans")
        if key in stored
        and redacted({key: stored[key]}) != redacted({key: now.get(key)})
        and role_of(key) is not Role.BOOKKEEPING
        and not is_among(key, [*NEVER_KEPT, *chosen - groups])
        and (key in FORMER_VALUES or not is_among(key, groups))
    }
    if stored["graph._target_"] != now["graph._target_"]:
        return {key: value for key, value in kept.items() if not key.startswith("graph.")}
    return kept


def for_new_jobs(
    jobs: list[tuple[Path, RunConfig, set[str]]], command: str
) -> dict[str, tuple[Any, Any]]:
    """The defaults that have changed since a sweep began: today's value, and the sweep's.

    Its new jobs get the sweep's, so that they can be compared with the old ones.
    """
    changed: dict[str, tuple[Any, Any]] = {}
    for number, (run_dir, config, chosen) in enumerate(jobs):
        now = dotted(asdict(config))
        own = own_settings(run_dir, config, chosen, command, number)
        changed |= {key: (now[key], value) for key, value in own.items()}
        # A job with a dense graph does not show which spans the others would have had.
        if (record := checkpoints.newest_record(run_dir)) and record["format_version"] == 1:
            changed["model.spans"] = "pooled", FORMER_VALUES["model.spans"]
    return changed


def is_among(key: str, keys: Iterable[str]) -> bool:
    """Whether one of `keys` is `key`, or lies above or below it."""
    return any(f"{a}.".startswith(f"{b}.") for k in keys for a, b in ((key, k), (k, key)))


def _choices(command: str, number: int) -> tuple[dict[str, Any], set[str]] | None:
    """The config files that a job of this command names, and the keys that it sets."""
    with suppress(UserError, ValueError, IndexError):
        _python, _m, _mtgraph, *arguments = shlex.split(command)
        flags, overrides = split_arguments(arguments, is_quiet=True)
        jobs = expand(overrides)
        typed = {key_of(o): o.partition("=")[2] for o in jobs[number if len(jobs) > 1 else 0]}
        files = {key: typed[key] for key in GROUPS if key in typed and key != "cluster"}
        return files | {"": flag_value(flags, "--config-name", "-cn")}, typed.keys() - {*GROUPS}
    return None
