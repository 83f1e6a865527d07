"""Training and sweeps: checks every job's config, then lets Hydra launch them."""

import logging
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from mtgraph import storage
from mtgraph.cli import show_messages
from mtgraph.cli.hydra import CONF, begun
from mtgraph.cli.hydra.compose import (
    compose,
    composed_config,
    expand,
    inherit,
    short_errors,
    validate,
    with_values,
)
from mtgraph.cli.hydra.folders import default_folder
from mtgraph.cli.hydra.overrides import (
    as_override,
    conceal_addresses,
    is_sweep,
    key_of,
    quote,
    reveal_addresses,
    split_arguments,
    with_run_config,
)
from mtgraph.config.run import Job, RunConfig, dotted
from mtgraph.errors import UserError
from mtgraph.model.folder import RESULTS, list_checkpoints
from mtgraph.redaction import in_messages, redact, redacted
from mtgraph.runs.folder import last_start
from mtgraph.storage import absolute
from mtgraph.user_code import UserCode

log = logging.getLogger(__name__)
ONLY_PRINTING = ("--help", "-h", "--hydra-help", "--cfg", "-c", "--info", "-i", "-sc")


def main(arguments: list[str]) -> None:
    if not any(argument.partition("=")[0] in ONLY_PRINTING for argument in arguments):
        run_jobs(arguments)
        return
    flags, overrides = split_arguments(arguments)
    if ("--cfg" in flags or "-c" in flags) and compose(overrides, flags).init_from:
        overrides = _with_inherited(overrides, flags)
    _call_hydra(flags, overrides, lambda _composed: None)


@in_messages()
def run_jobs(arguments: list[str]) -> Path:
    """Run what the arguments ask for. Returns the folder of the run, or of the sweep."""
    flags, overrides = split_arguments(arguments)
    jobs = expand(overrides)
    composed = [composed_config(job, flags) for job in jobs]
    configs = list(map(validate, composed))
    submits = any(config.cluster.name == "slurm" for config in configs)
    sweeper = composed[0].hydra.runtime.choices["hydra/sweeper"]
    is_many = is_sweep(flags) and (len(jobs) > 1 or sweeper != "basic")
    command = shlex.join(redacted(["python", "-m", "mtgraph", *arguments]))
    name, code = default_folder(overrides, is_sweep(flags)), UserCode(configs[0].targets)
    if code.stale:
        raise UserError(
            f"{code.stale[0]} was edited after Python imported it, so its old code would be "
            "trained. Call importlib.reload on the module, or restart Python."
        )
    if not is_sweep(flags):
        name = _for_this_code(name, command, code.checksum)
    overrides, folder = _with_folder(overrides, flags, configs, submits, is_many, name)
    configs = _check_jobs(composed, configs, None if is_sweep(flags) else folder)
    former = {}
    if is_many and sweeper == "basic" and folder.exists():
        folders = [Path(c.run_dir or folder / str(n)) for n, c in enumerate(configs)]
        if len({*folders}) == 1:  # The run_dir that they share is the sweep's.
            folders = [folder / str(n) for n in range(len(configs))]
        chosen = [begun.chosen_keys(job, job.hydra) for job in composed]
        former = begun.for_new_jobs(list(zip(folders, configs, chosen, strict=True)), command)
    if submits:
        flags, overrides = _for_slurm(flags, overrides, configs, folder)
    common = {key_of(o) for o in set.intersection(*map(set, jobs))} | {"run_dir"}
    job = partial(
        run_job, command=command, common_keys=common, former=former, launcher_pid=os.getpid()
    )
    failures: list[UserError] = []
    try:
        _call_hydra(flags, conceal_addresses(overrides), partial(_noting, failures, job))
    except UserError as error:  # From a launcher or a search, once their other jobs have ended.
        failures.append(error)
    finally:
        _redact_sweep_file(folder)
    if is_many:
        _print_table([folder, *(Path(config.run_dir) for config in configs if config.run_dir)])
    if len(failures) == 1:
        raise failures[0]
    if failures:
        raise UserError(f"{len(failures)} jobs failed. Each one's error is above.")
    return folder


@in_messages()
def run_job(
    composed: DictConfig,
    command: str,
    common_keys: set[str],
    former: dict[str, tuple[Any, Any]],
    launcher_pid: int,
) -> float | None:
    """One job, here or in a process that SLURM started. A search maximises what it returns.

    former: the defaults that have changed since its sweep began, as `begun.for_new_jobs` has them.
    """
    from mtgraph.training.launch import launch

    if os.getpid() != launcher_pid:
        show_messages()
    state = HydraConfig.get()
    run_dir = Path(absolute(composed.run_dir or state.runtime.output_dir))
    validate(composed, state)  # From here on, we know what came from the environment.
    overrides = redacted([reveal_addresses(override) for override in state.overrides.task])
    name = " ".join(o.lstrip("+") for o in overrides if key_of(o) not in common_keys)
    sweep_dir = absolute(state.sweep.dir) if state.mode == RunMode.MULTIRUN else None
    if sweep_dir and os.getpid() == launcher_pid:
        _redact_sweep_file(Path(sweep_dir))
    if name and sweep_dir:
        log.info(f"\nJob {state.job.num}: {name}")
    config, inherited = inherit(composed, state, run_dir)
    chosen, now = begun.chosen_keys(composed, state), dotted(asdict(config))
    if list_checkpoints(run_dir):
        number = state.job.num if sweep_dir else 0
        kept = begun.own_settings(run_dir, config, chosen, command, number)
    else:
        kept = {k: old for k, (new, old) in former.items() if k not in chosen and now.get(k) == new}
    if kept:
        shown = " ".join(f"{key}={value}" for key, value in kept.items())
        log.info(f"This began under earlier defaults, and keeps {shown}")
    config = with_values(config, kept)
    config.run_dir = str(run_dir)
    return launch(config, Job(overrides, command, sweep_dir, name, inherited, sorted(chosen)))


def _for_this_code(folder: str, command: str, code: str) -> str:
    """Like other settings, other code gets another default folder, once the first has results."""
    start, other = last_start(Path(folder)), f"{folder}_code-{code[:8]}"
    is_repeated = Path(folder, RESULTS).exists() and start.get("command") == command
    is_other = (start.get("code") or code) != code
    return other if is_other and (is_repeated or Path(other).exists()) else folder


def _redact_sweep_file(folder: Path) -> None:
    """Hydra writes the whole config there, also what the user's files hold."""
    path = folder / "multirun.yaml"
    with suppress(OSError, yaml.YAMLError):
        if redact(text := path.read_text("utf-8")) != text:
            storage.write_text(
                path, yaml.safe_dump(redacted(yaml.safe_load(text)), sort_keys=False)
            )


def _call_hydra(flags: list[str], overrides: list[str], job: Callable) -> None:
    sys.argv = [sys.argv[0], *with_run_config(flags, overrides), *overrides]
    # Hydra then raises errors instead of printing them, and we choose which need a traceback.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with short_errors():
        hydra.main(str(CONF), "config", version_base="1.3")(job)()


def _noting(failures: list[UserError], job: Callable, composed: DictConfig) -> float | None:
    """Collect a job's error. Hydra would reword it, and report only the first of a sweep."""
    state = HydraConfig.get()
    try:
        return job(composed)
    except UserError as error:
        if any(
            state.runtime.choices[f"hydra/{part}"] != "basic" for part in ("launcher", "sweeper")
        ):
            raise
        if state.mode == RunMode.MULTIRUN:
            log.error(f"Job {state.job.num} failed: {error}")
        failures.append(error)
        return None


def _check_jobs(
    jobs: list[DictConfig], configs: list[RunConfig], run_dir: Path | None
) -> list[RunConfig]:
    """Refuse a wrong init_from, graph, loss, layer or optimizer before any folder is made.

    Returns the configs with what init_from brings.
    """
    from mtgraph.training.launch import process_count
    from mtgraph.training.setup import check_parts

    checked, configs = set(), list(configs)
    for number, (composed, config) in enumerate(zip(jobs, configs, strict=True)):
        if config.init_from:
            try:
                config = inherit(composed, composed.hydra, run_dir, is_quiet=True)[0]
                configs[number] = config
            except UserError:
                if run_dir:
                    raise
                continue  # In a sweep, an earlier job may yet write it.
        if config.cluster.name == "local":
            process_count(config)
        own = config.model if config.model.targets else None
        parts = str(
            [
                config.graph,
                config.loss,
                config.schedule,
                config.optimizer.custom,
                own,
                config.trainer.attention,
            ]
        )
        if parts not in checked:
            checked.add(parts)
            check_parts(deepcopy(config))
    return configs


def _with_inherited(overrides: list[str], flags: list[str]) -> list[str]:
    """Overrides under which Hydra prints what a new run would inherit from init_from."""
    composed = composed_config(overrides, flags)
    try:
        config, defaults = inherit(composed, composed.hydra, None)
    except UserError as error:
        log.warning(f"This is without what init_from would bring. {error}")
        return overrides
    values = dotted(asdict(config))
    graph = ["graph=custom"] * ("graph._target_" in defaults)
    shown = [key for key in values if key in defaults or (graph and key.startswith("graph."))]
    return [*overrides, *graph, *(as_override(key, values[key]) for key in shown)]


def _print_table(folders: list[Path]) -> None:
    from mtgraph.analysis.compare import compare
    from mtgraph.analysis.runs import Run, find_runs
    from mtgraph.analysis.tables import as_text
    from mtgraph.distributed.ranks import Rank, given_rank

    runs: dict[Path, Run] = {}
    for folder in dict.fromkeys(folders) if (given_rank() or Rank()).number == 0 else []:
        with suppress(UserError):  # A job that was refused has left no run.
            runs |= {run.folder.resolve(): run for run in find_runs([folder])}
    if runs:
        print(f"\n{as_text(compare(list(runs.values())))}")


def _for_slurm(
    flags: list[str], overrides: list[str], configs: list[RunConfig], folder: Path
) -> tuple[list[str], list[str]]:
    """Hydra launches only sweeps, so a single job goes as a sweep of one, in the same folder."""
    from mtgraph.cli.hydra import slurm

    if any(config.cluster.name != "slurm" for config in configs):
        raise UserError("The jobs of a sweep must share their cluster. Start one sweep for each.")
    if "%" in str(folder) or "\\" in str(folder) or not str(folder).isprintable():
        raise UserError(
            f"SLURM would rewrite the folder {str(folder)!r}. Choose a run_dir without %, \\ or a "
            "line break."
        )
    slurm.register()
    if is_sweep(flags):
        return flags, overrides
    return [*flags, "--multirun"], [*overrides, "hydra.sweep.subdir=."]


def _with_folder(
    overrides: list[str],
    flags: list[str],
    configs: list[RunConfig],
    submits: bool,
    is_many: bool,
    folder: str,
) -> tuple[list[str], Path]:
    """Point Hydra at the output folder. A run_dir that a sweep's jobs share is the sweep's."""
    key = "hydra.sweep.dir" if is_sweep(flags) or submits else "hydra.run.dir"
    if configs[0].run_dir and len({config.run_dir for config in configs}) == 1:
        folder = absolute(configs[0].run_dir)
        if is_many:
            overrides = [*(o for o in overrides if key_of(o) != "run_dir"), "run_dir=''"]
    if key not in map(key_of, overrides):
        overrides = [*overrides, f"{key}={quote(folder)}"]
    elif is_many or not configs[0].run_dir:
        with short_errors():
            folder = OmegaConf.select(composed_config(expand(overrides)[0], flags), key)
        # Resolved once, in case it holds the time.
        overrides = [*(o for o in overrides if key_of(o) != key), f"{key}={quote(folder)}"]
    return overrides, Path(absolute(folder))
