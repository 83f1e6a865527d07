"""Submits a sweep's jobs to SLURM, and waits for them.

hydra-submitit-launcher runs each job. Its own submission gives all jobs the same resources, reads
only rank 0's result, and waits for ever for a killed job on a cluster without accounting.
"""

import getpass
import json
import logging
import shlex
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import submitit
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher
from omegaconf import DictConfig, OmegaConf
from submitit.core.utils import FailedJobError, UncompletedJobError

from mtgraph.cli.hydra.resources import place_tasks
from mtgraph.config.run import HUB_PREFIX
from mtgraph.distributed.signals import TIME_WARNING
from mtgraph.errors import UserError
from mtgraph.model.folder import read_results
from mtgraph.redaction import in_messages
from mtgraph.storage import absolute

log = logging.getLogger(__name__)
NOT_FOR_SBATCH = ("_target_", "submitit_folder", "max_num_timeout")
SBATCH_NAMES = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}
LOG_LINES_SHOWN = 12
# A container has no scontrol, so the batch script requeues a run that stopped on the warning.
REQUEUE_FROM_OUTSIDE = f"""status=$?
job=${{SLURM_ARRAY_JOB_ID:+${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID}}
[ $status -ne {128 + TIME_WARNING} ] || scontrol requeue "${{job:-$SLURM_JOB_ID}}"
exit $status"""


class Launcher(SlurmLauncher):
    """The Hydra launcher of cluster=slurm."""

    # Hydra accepts a plugin only under this name.
    __module__ = "hydra_plugins.mtgraph"

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        if not shutil.which("sbatch"):
            raise UserError("cluster=slurm needs sbatch. Run this on the cluster's login node.")
        assert self.hydra_context and self.config and self.task_function
        runner = SlurmLauncher()
        runner.setup(
            hydra_context=self.hydra_context, task_function=self.task_function, config=self.config
        )
        overrides = dict(enumerate(map(list, job_overrides), initial_job_idx))
        arrays = defaultdict(list)
        for number, job in overrides.items():
            composed = self.hydra_context.config_loader.load_sweep_config(self.config, job)
            arrays[json.dumps(request(composed))].append(number)
        jobs: dict[int, submitit.Job] = {}
        for wanted, numbers in arrays.items():
            calls = [partial(_run, runner, overrides[n], n, Singleton.get_state()) for n in numbers]
            jobs.update(zip(numbers, self._submit(json.loads(wanted), calls), strict=True))
            for n in numbers:
                shown = " ".join(filter_overrides(overrides[n]))
                log.info(
                    "Job %s: %s\n  log: %s", jobs[n].job_id, shown, jobs[n].task(0).paths.stdout
                )
        log.info("Waiting for the jobs. They go on if you press Ctrl-C; scancel ends them.")
        _wait({job.job_id for job in jobs.values()})
        return [_outcome(jobs[number], job) for number, job in overrides.items()]

    def _submit(self, wanted: dict[str, Any], calls: list[Any]) -> list[submitit.Job]:
        folder = self.params["submitit_folder"]
        executor = submitit.SlurmExecutor(folder, python=wanted.pop("python", None))
        executor.update_parameters(**wanted)
        try:
            return executor.submit_array(calls)
        except FailedJobError as error:
            raise UserError(f"SLURM refused the job. Check the cluster.* keys.\n{error}") from None


def register() -> None:
    sys.modules[Launcher.__module__] = sys.modules[__name__]
    Plugins.instance().register(Launcher)


def request(composed: DictConfig) -> dict[str, Any]:
    """What one job asks of submitit."""
    launcher = cast(dict, OmegaConf.to_container(composed.hydra.launcher, resolve=True))
    wanted: dict[str, Any] = {"nodes": 1, "ntasks_per_node": 1}
    wanted |= {
        SBATCH_NAMES.get(k, k): v for k, v in launcher.items() if v and k not in NOT_FOR_SBATCH
    }
    if memory := wanted.pop("mem_gb", None):
        wanted["mem"] = f"{memory}G"
    gpus = place_tasks(wanted, composed.trainer.nproc)
    wanted["signal_delay_s"] = min(launcher["signal_delay_s"], 30 * wanted["time"])
    wanted["srun_args"] = ["--kill-on-bad-exit=1"]
    if cpus := wanted.get("cpus_per_task"):  # Some releases of srun do not inherit it.
        wanted["srun_args"].append(f"--cpus-per-task={cpus}")
    if image := composed.cluster.container:
        _add_container(wanted, image, _folders(composed), gpus)
    return wanted


def _add_container(wanted: dict[str, Any], image: str, folders: list[str], gpus: int) -> None:
    """Apptainer runs a .sif file, and pyxis any other image."""
    mounts = ",".join(f"{folder}:{folder}" for folder in folders)
    wanted["teardown"] = [REQUEUE_FROM_OUTSIDE]
    if image.endswith(".sif"):
        driver = ["--nv"] if gpus else []
        command = ["apptainer", "exec", *driver, "--bind", mounts, absolute(image), "python"]
        wanted["python"] = shlex.join(command)
    else:
        options = {"image": image, "mounts": mounts, "workdir": Path.cwd()}
        wanted["srun_args"] += [f"--container-{key}={value}" for key, value in options.items()]
        wanted["python"] = "python"


def _folders(composed: DictConfig) -> list[str]:
    """What a job reads and writes. A mount needs its folder to exist."""
    written = [
        absolute(p) for p in (composed.hydra.sweep.dir, composed.run_dir, composed.cache_dir)
    ]
    for folder in written:
        Path(folder).mkdir(parents=True, exist_ok=True)
    named = ".", composed.dataset.path, (composed.init_from or "").removeprefix(HUB_PREFIX)
    read = [absolute(path) for path in named if path and Path(absolute(path)).exists()]
    return sorted({*written, *read})


@in_messages()
def _run(runner: SlurmLauncher, overrides: list[str], number: int, singletons: Any) -> JobReturn:
    """One rank of one job. Hydra holds back a job's error, and SLURM must see it."""
    result = runner(overrides, "hydra.sweep.dir", number, f"job_id_for_{number}", singletons)
    try:
        _ = result.return_value
    except UserError as error:
        sys.exit(f"Error: {error}")
    return result


def _wait(job_ids: set[str]) -> None:
    command = ["squeue", "--all", "--array", "--noheader", "--format=%i", "-u", getpass.getuser()]
    started = time.monotonic()
    while True:
        time.sleep(min(30, 1 + (time.monotonic() - started) / 50))
        queue = subprocess.run(command, capture_output=True, text=True)
        # A busy controller may fail to answer, which says nothing of the jobs.
        if queue.returncode == 0 and job_ids.isdisjoint(queue.stdout.split()):
            return


def _outcome(job: submitit.Job, overrides: list[str]) -> JobReturn:
    ranks = [job.task(rank) for rank in range(job.num_tasks)]
    if all(rank.paths.result_pickle.exists() for rank in ranks):
        with suppress(UncompletedJobError):
            result = job.results()[0]
            folder = absolute(result.cfg.run_dir or result.hydra_cfg.hydra.runtime.output_dir)
            dev = read_results(Path(folder))["dev"]
            metric = dev.get("best_metric", "bleu")
            log.info("Job %s is finished: dev %s %.2f", job.job_id, metric, dev[metric])
            return result
    path = ranks[0].paths.stdout
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    ending = "".join(f"\n  {line}" for line in lines[-LOG_LINES_SHOWN:])
    error = UserError(
        f"Job {job.job_id} failed or was cancelled; the same command goes on from its last "
        f"checkpoint. Each rank has a log in {path.parent}. Rank 0's ends:{ending}"
    )
    log.error("Job %s failed.", job.job_id)
    return JobReturn(overrides=overrides, status=JobStatus.FAILED, _return_value=error)
