"""Training and sweeps: checks every job's config, then lets Hydra launch them."""

import logging
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from mtgraph.cli import show_messages
from mtgraph.cli.hydra.compose import (
    CONF,
    absolute,
    compose,
    expand,
    is_search,
    short_errors,
    validate,
)
from mtgraph.cli.hydra.folders import default_folder
from mtgraph.cli.hydra.overrides import is_sweep, key_of, quote, split_arguments
from mtgraph.config.run import RunConfig
from mtgraph.errors import UserError

ONLY_PRINTING = ("--help", "-h", "--hydra-help", "--cfg", "-c", "--info", "-i", "-sc")


def main(arguments: list[str]) -> None:
    flags, overrides = split_arguments(arguments)
    common: set[str] = set()
    failures: list[UserError] = []
    if not any(flag.partition("=")[0] in ONLY_PRINTING for flag in flags):
        jobs = expand(overrides)
        configs = [compose(job, flags) for job in jobs]
        _check_graphs(configs)
        submits = any(config.cluster.name == "slurm" for config in configs)
        is_many = is_sweep(flags) and (len(jobs) > 1 or is_search(jobs[0], flags))
        overrides = _with_folder(overrides, configs, is_sweep(flags), submits, is_many)
        if submits:
            flags, overrides = _for_slurm(flags, overrides, configs)
        common = {key_of(o) for o in set.intersection(*map(set, jobs))} | {"run_dir"}
    elif "--cfg" in flags or "-c" in flags:
        compose(overrides, flags)

    command = shlex.join(["python", "-m", "mtgraph", *arguments])
    sys.argv = [sys.argv[0], *flags, *overrides]
    # Hydra then raises errors instead of printing them, and we choose which need a traceback.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    job = partial(run_job, command=command, common_keys=common)
    with short_errors():
        hydra.main(str(CONF), "config", version_base="1.3")(partial(_noting, failures, job))()
    if len(failures) == 1:
        raise failures[0]
    if failures:
        raise UserError(f"{len(failures)} jobs failed. Each one's error is above.")


def _noting(failures: list[UserError], job: Callable, composed: DictConfig) -> float | None:
    """Hydra would add words of its own to an error, and of a sweep's report only the first."""
    state = HydraConfig.get()
    try:
        return job(composed)
    except UserError as error:
        if any(
            state.runtime.choices[f"hydra/{part}"] != "basic" for part in ("launcher", "sweeper")
        ):
            raise
        if state.mode == RunMode.MULTIRUN:
            logging.getLogger(__name__).error(f"Job {state.job.num} failed: {error}")
        failures.append(error)
        return None


def run_job(composed: DictConfig, command: str, common_keys: set[str]) -> float | None:
    """One job, here or in a process that SLURM started. A search maximises what it returns."""
    from mtgraph.graphs.topology import Topology
    from mtgraph.training.job import Job, run

    show_messages()
    config, state = validate(composed), HydraConfig.get()
    config.graph = Topology(config.graph).config
    config.run_dir = absolute(config.run_dir or state.runtime.output_dir)
    sweep_dir = absolute(state.sweep.dir) if state.mode == RunMode.MULTIRUN else None
    overrides = list(state.overrides.task)
    name = " ".join(o.lstrip("+") for o in overrides if key_of(o) not in common_keys)
    if name and sweep_dir:
        logging.getLogger(__name__).info(f"\nJob {state.job.num}: {name}")
    return run(config, Job(overrides, command, sweep_dir, name))


def _check_graphs(configs: list[RunConfig]) -> None:
    from mtgraph.graphs.dgl_import import import_dgl
    from mtgraph.graphs.topology import Topology

    if any(config.trainer.attention == "dgl" for config in configs):
        import_dgl()
    for graph in {str(config.graph): config.graph for config in configs}.values():
        Topology(graph).check()


def _for_slurm(
    flags: list[str], overrides: list[str], configs: list[RunConfig]
) -> tuple[list[str], list[str]]:
    """Hydra launches only sweeps, so a single job goes as a sweep of one, in the same folder."""
    from mtgraph.cli.hydra import slurm

    if any(config.cluster.name != "slurm" for config in configs):
        raise UserError("The jobs of a sweep must share their cluster. Start one sweep for each.")
    slurm.register()
    if is_sweep(flags):
        return flags, overrides
    return [*flags, "--multirun"], [*overrides, "hydra.sweep.subdir=."]


def _with_folder(
    overrides: list[str], configs: list[RunConfig], sweep: bool, submits: bool, is_many: bool
) -> list[str]:
    """Point Hydra at the output folder. A run_dir that a sweep's jobs share is the sweep's."""
    key = "hydra.sweep.dir" if sweep or submits else "hydra.run.dir"
    folder = default_folder(overrides, sweep)
    if configs[0].run_dir and len({config.run_dir for config in configs}) == 1:
        folder = absolute(configs[0].run_dir)
        if is_many:
            overrides = [*(o for o in overrides if key_of(o) != "run_dir"), "run_dir=''"]
    return overrides if key in map(key_of, overrides) else [*overrides, f"{key}={quote(folder)}"]
