"""On the cluster of scripts/slurm-cluster."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import submitit
import torch
from small_runs import end, losses, results, rows, small, start, train, wait_for

from mtgraph.cli.hydra.compose import composed_config
from mtgraph.cli.hydra.slurm import request

pytestmark = pytest.mark.slurm
TEMPLATE = Path(__file__).parents[2] / "scripts/train.sbatch"
STEPS = 60
GIVEN = "$SLURMD_NODENAME $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK"


@pytest.fixture(scope="module")
def alone(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("alone")
    train(folder, cache, max_steps=STEPS)
    return folder


@pytest.fixture(autouse=True)
def empty_queue():
    assert "ClusterName=mtgraph" in Path(os.environ["SLURM_CONF"]).read_text()
    yield
    for job in slurm("squeue", "--noheader", "--format=%i").split():
        slurm("scancel", job)


def slurm(*command, **options):
    return subprocess.check_output(command, text=True, timeout=60, **options).strip()


def submit(run_dir, cache, *overrides, **options):
    steps = f"trainer.max_steps={STEPS}"
    return start(run_dir, cache, "cluster=slurm", steps, *overrides, **options)


def job_of(run_dir):
    return next(path.name for path in run_dir.glob(".submitit/[0-9]*"))


def log_of(run_dir):
    return next(run_dir.glob(".submitit/*/*_0_log.out")).read_text()


def with_path(folder):
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


def check_tasks(printed, gpus, cores):
    """Each task printed GIVEN. A rank takes the GPU at its local number, of those that it sees."""
    tasks = [line.split() for line in printed.splitlines()]
    taken = {(node, seen.split(",")[int(local)]) for node, local, seen, _ in tasks}
    seen = {(node, gpu) for node, _, seen, _ in tasks for gpu in seen.split(",")}
    assert len(tasks) == len(taken) == len(seen) == 2 * gpus, printed
    assert {int(task[3]) for task in tasks} == {cores}, printed


def test_every_way_to_ask_for_gpus_gives_each_a_task_and_cores(tmp_path):
    """The jobs run a shell in Python's place."""
    additional = "+hydra.launcher.additional_parameters"
    ways = {
        "cluster.gpus_per_node=4": (4, 4),
        "hydra.launcher.gpus_per_node=2 hydra.launcher.cpus_per_gpu=3": (2, 3),
        "hydra.launcher.gres=gpu:4 cluster.cpus_per_task=2": (4, 2),
        "hydra.launcher.gres=gpu:a100:2 cluster.gpus_per_node=2": (2, 4),
        "hydra.launcher.gpus_per_task=1 trainer.nproc=2": (2, 4),
        f"{additional}.gpus=a100:4": (2, 4),
        f"{additional}.gres=gpu:2": (2, 4),
        f"{additional}.gpus-per-node=2": (2, 4),
        f"{additional}.gpus-per-task=1 hydra.launcher.tasks_per_node=2": (2, 4),
    }
    (tmp_path / "python").write_text(f"#!/bin/sh\necho {GIVEN}\n")
    (tmp_path / "python").chmod(0o755)
    slurm("sbatch", "--output=template", TEMPLATE, cwd=tmp_path, env=with_path(tmp_path))
    jobs = {}
    for way in ways:
        executor = submitit.SlurmExecutor(tmp_path, python=str(tmp_path / "python"))
        overrides = ["cluster=slurm", "cluster.nodes=2", f"hydra.sweep.dir={tmp_path}"]
        executor.update_parameters(**request(composed_config(overrides + way.split(), [])))
        jobs[way] = executor.submit(print)
    wait_for(lambda: time.sleep(0.5) or not slurm("squeue", "--noheader"))
    check_tasks((tmp_path / "template").read_text(), 8, 8)
    for way, (gpus, cores) in ways.items():
        logs = tmp_path.glob(f"{jobs[way].job_id}_*_log.out")
        check_tasks("".join(log.read_text() for log in logs), gpus, cores)
        assert jobs[way].num_tasks == 2 * gpus


def test_job_with_gpus_does_not_train_on_the_cpu(tmp_path, cache):
    code, messages = end(submit(tmp_path, cache, "hydra.launcher.gres=gpu:1"))
    assert code == 1 and "SLURM gave this job GPUs, but torch" in messages, messages
    assert not rows(tmp_path)


def test_sweep_gives_each_job_its_own_nodes(tmp_path, cache, alone):
    code, messages = end(submit(tmp_path, cache, "-m", "cluster.nodes=1,2"))
    assert code == 0, messages
    for nodes, folder in enumerate([tmp_path / "0", tmp_path / "1"], 1):
        assert results(folder)["processes"] == nodes
        assert losses(folder) == pytest.approx(losses(alone), rel=1e-4)


def test_preempted_job_is_requeued_and_matches_the_uninterrupted_one(tmp_path, cache, alone, hold):
    process = submit(tmp_path, cache, "cluster.nodes=2", "trainer.nproc=2", *hold.overrides)
    hold.wait()
    slurm("srun", "--partition=high", "--nodes=2", "--exclusive", "true")
    code, messages = end(process, timeout=240)
    assert code == 0, messages
    assert "Stopped by SIGTERM" in log_of(tmp_path) and "Resuming from step" in log_of(tmp_path)
    assert results(tmp_path)["processes"] == 4
    assert losses(tmp_path) == pytest.approx(losses(alone), rel=1e-4)
    assert (tmp_path / "test.hyp").read_text() == (alone / "test.hyp").read_text()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="sharding needs torch 2.13")
def test_job_sharded_over_both_nodes_is_requeued_and_trains_the_same(tmp_path, cache, alone, hold):
    process = submit(tmp_path, cache, "cluster.nodes=2", "trainer.sharding=fsdp", *hold.overrides)
    hold.wait()
    slurm("scancel", "--signal=USR2", job_of(tmp_path))
    code, messages = end(process, timeout=240)
    assert code == 0, messages
    assert "Stopped by SIGUSR2" in log_of(tmp_path) and "Resuming from step" in log_of(tmp_path)
    assert log_of(tmp_path).count("Sharded over 2") == 2
    assert losses(tmp_path) == pytest.approx(losses(alone), rel=1e-4)
    assert (tmp_path / "test.hyp").read_text() == (alone / "test.hyp").read_text()


def test_failing_rank_fails_the_job(tmp_path, cache):
    env = os.environ | {"FAULT_AFTER": str(tmp_path / "metrics.jsonl")}
    overrides = "cluster.nodes=2", "graph._target_=faulty_graph.window"
    code, messages = end(submit(tmp_path, cache, *overrides, env=env))
    assert code == 1 and "Rank 1 on" in messages and "the fault on rank 1" in messages, messages
    assert "JobState=FAILED" in slurm("scontrol", "show", "job", job_of(tmp_path))


def test_cancelled_job_saves_and_is_not_requeued(tmp_path, cache):
    process = submit(tmp_path, cache, "trainer.max_steps=1000000")
    wait_for(lambda: rows(tmp_path))
    slurm("scancel", job_of(tmp_path))
    code, messages = end(process)
    assert code == 1 and f"goes on from step {len(rows(tmp_path))}" in messages, messages


def test_job_in_a_container_is_requeued_from_outside(tmp_path, cache, hold):
    """The stand-in for Apptainer notes its arguments, and has no SLURM commands inside."""
    inside = (
        f'printf "%s\\n" "$@" >{tmp_path}/called; shift 5; PATH=/nowhere exec {sys.executable} "$@"'
    )
    (tmp_path / "apptainer").write_text(f"#!/bin/sh\n{inside}\n")
    (tmp_path / "apptainer").chmod(0o755)
    overrides = "cluster.container=image.sif", *hold.overrides
    process = submit(tmp_path, cache, *overrides, env=with_path(tmp_path))
    hold.wait()
    slurm("scancel", "--signal=USR2", job_of(tmp_path))
    code, messages = end(process)
    assert code == 0, messages
    verb, flag, mounts, image, program = (tmp_path / "called").read_text().splitlines()[:5]
    assert [verb, flag, image, program] == ["exec", "--bind", f"{Path.cwd()}/image.sif", "python"]
    assert {f"{folder}:{folder}" for folder in (tmp_path, cache, cache / "corpus")} <= set(
        mounts.split(",")
    )
    assert "its batch script must" in log_of(tmp_path) and "Resuming from" in log_of(tmp_path)


def test_time_warning_requeues_a_job_of_the_sbatch_template(tmp_path, cache, alone, hold):
    lines = TEMPLATE.read_text().splitlines(keepends=True)
    (tmp_path / "job").write_text("".join(line for line in lines if "gpus" not in line))
    sbatch = ["sbatch", "--parsable", "--ntasks-per-node=1", "--cpus-per-task=1", "--output=log"]
    overrides = small(cache, [f"run_dir={tmp_path}", f"trainer.max_steps={STEPS}", *hold.overrides])
    job = slurm(
        *sbatch, "job", *overrides, cwd=tmp_path, env=with_path(Path(sys.executable).parent)
    )
    hold.wait()
    slurm("scancel", "--signal=USR2", job)
    wait_for((tmp_path / "results.json").exists)
    assert "Stopped by SIGUSR2" in (tmp_path / "log").read_text()
    assert losses(tmp_path) == pytest.approx(losses(alone), rel=1e-4)


def test_refused_request_is_explained(tmp_path, cache):
    code, messages = end(submit(tmp_path, cache, "cluster.partition=missing"))
    assert code == 1 and "nvalid partition" in messages and "Traceback" not in messages, messages
