import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from distributed import rank_checks
from small_runs import end, losses, results, rows, saved_steps, small, start, train, wait_for

from mtgraph.distributed.supervisor import supervise

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
SCRIPTS = Path(__file__).parents[2] / "scripts"
STEPS = ("trainer.max_steps=50", "trainer.eval_every=20")
ENDLESS = "trainer.max_steps=1000000"


@pytest.fixture(scope="module")
def checks(tmp_path_factory, cache):
    return supervise(partial(rank_checks.run_all, tmp_path_factory.mktemp("checks"), cache), 3)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("alone")
    train(folder, cache, max_steps=50, eval_every=20)
    return folder


def assert_same_run(found, expected):
    assert losses(found) == pytest.approx(losses(expected), rel=1e-4)
    assert results(found)["dev"] == pytest.approx(results(expected)["dev"], rel=1e-4)
    assert (found / "test.hyp").read_text() == (expected / "test.hyp").read_text()


def descendants(pid):
    children = [f.read_text().split() for f in Path(f"/proc/{pid}/task").glob("*/children")]
    return [n for ids in children for child in map(int, ids) for n in (child, *descendants(child))]


def rank_processes(pid):
    return [n for n in descendants(pid) if "torch/lib" in Path(f"/proc/{n}/maps").read_text()]


def listening_addresses(pids):
    own = {
        str(link.readlink())
        for pid in pids
        for link in Path(f"/proc/{pid}/fd").iterdir()
        if link.is_socket()
    }
    tables = [table.read_text().splitlines()[1:] for table in Path("/proc/net").glob("tcp*")]
    sockets = [line.split() for table in tables for line in table]
    return {s[1].partition(":")[0] for s in sockets if s[3] == "0A" and f"socket:[{s[9]}]" in own}


def is_gone(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def launch_hosts(tmp_path, cache, *overrides):
    """Two "machines", reached by an ssh that runs the command here."""
    (tmp_path / "hosts").write_text("\ufeff# Ours\r\n127.0.0.1 slots=1\r\n\r\nlocalhost\r\n")
    ssh = """sh -c 'shift; exec sh -c "$1"' ssh"""
    command = [sys.executable, SCRIPTS / "launch-hosts", f"--ssh={ssh}"]
    command += [f"--port={20_000 + os.getpid() % 10_000}", tmp_path / "hosts"]
    command += [f"run_dir={tmp_path}", *small(cache, overrides)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)


def test_gradients_equal_those_of_distributed_data_parallel(checks):
    assert max(checks["equals_ddp"]) < 1e-6


def test_ranks_with_empty_shards_get_the_whole_gradient(checks):
    assert max(checks["empty_shards"]) < 1e-6


def test_buckets_leave_during_the_last_backward_pass_only(checks):
    for *earlier, last in checks["overlap"]:
        assert last > 0 and not any(earlier)


def test_one_rank_may_run_out_of_memory_after_it_has_sent_buckets(checks):
    errors, have_split = zip(*checks["out_of_memory"], strict=True)
    assert max(errors) < 1e-5 and have_split == (False, True, False)


def test_non_finite_gradient_on_one_rank_skips_the_step_on_all(checks):
    assert checks["non_finite"] == [[1, True]] * 3


def test_sharded_evaluation_counts_each_sentence_once(checks):
    for (scores, lines), (expected_scores, expected_lines) in checks["evaluation"]:
        assert scores == pytest.approx(expected_scores) and lines == expected_lines


def test_muon_divided_among_the_ranks_makes_the_same_update(checks):
    assert max(checks["muon"]) < 1e-3


def test_ranks_divide_the_cores(checks):
    allowed = os.sched_getaffinity(0)
    assert {cpu for cpus, _ in checks["cores"] for cpu in cpus} == allowed
    assert sum(threads for _, threads in checks["cores"]) <= max(3, len(allowed))


def test_three_processes_train_the_same_model_as_one(tmp_path, cache, alone):
    assert train(tmp_path, cache, max_steps=50, eval_every=20, nproc=3)["processes"] == 3
    assert_same_run(tmp_path, alone)


def test_two_processes_under_torchrun_train_the_same_model_in_each_job(tmp_path, cache, alone):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    sweep = ["-m", "trainer.micro_batch_tokens=192,48"]
    overrides = [*STEPS, *sweep]
    code, messages = end(start(tmp_path, cache, *overrides, launcher=torchrun))
    assert code == 0, messages
    assert messages.count("some stay idle. Set trainer.micro_batch_tokens=96,") == 1
    assert results(tmp_path / "1")["processes"] == 2
    assert_same_run(tmp_path / "1", alone)


def test_tasks_of_one_srun_step_meet_and_train_the_same_model(tmp_path, cache, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        step = os.environ | {"MASTER_PORT": str(free.getsockname()[1]), "SLURM_JOB_ID": "7"}
    step |= {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost"}
    tasks = [
        start(tmp_path, cache, *STEPS, env=step | {"SLURM_PROCID": n, "SLURM_LOCALID": n})
        for n in "01"
    ]
    try:
        for code, messages in map(end, tasks):
            assert code == 0, messages
    finally:
        tasks[1].kill()  # It would wait ten minutes for a rank 0 that failed.
    assert results(tmp_path)["processes"] == 2
    assert_same_run(tmp_path, alone)


def test_run_stopped_on_two_processes_is_finished_on_one(tmp_path, cache, alone, hold):
    overrides = *STEPS, *hold.overrides
    process = start(tmp_path, cache, *overrides, "trainer.nproc=2", start_new_session=True)
    hold.wait()
    os.killpg(process.pid, signal.SIGINT)  # As Ctrl-C does.
    code, messages = end(process)
    assert code == 130 and "Traceback" not in messages, messages
    assert saved_steps(tmp_path)[-1] == len(rows(tmp_path)) < 50
    code, messages = end(start(tmp_path, cache, *overrides))
    assert code == 0, messages
    assert_same_run(tmp_path, alone)


def test_rank_that_dies_ends_the_others(tmp_path, cache):
    process = start(tmp_path, cache, ENDLESS, "trainer.nproc=2")
    wait_for(lambda: rows(tmp_path))
    ranks = rank_processes(process.pid)
    os.kill(ranks[1], signal.SIGKILL)
    code, messages = end(process, timeout=60)
    assert code == 1 and "Rank 1 died of SIGKILL" in messages, messages
    assert all(map(is_gone, ranks))


def test_rank_that_dies_on_another_machine_ends_the_others(tmp_path, cache):
    process = launch_hosts(tmp_path, cache, ENDLESS)
    wait_for(lambda: rows(tmp_path))
    ranks = rank_processes(process.pid)
    os.kill(ranks[1], signal.SIGKILL)
    code, messages = end(process, timeout=60)
    assert code != 0 and "Rank 1 was killed" in messages, messages
    assert all(map(is_gone, ranks))


def test_ranks_of_one_machine_listen_on_loopback_only_and_save_on_term(tmp_path, cache):
    process = launch_hosts(tmp_path, cache, ENDLESS)
    wait_for(lambda: rows(tmp_path))
    addresses = listening_addresses(rank_processes(process.pid))
    process.terminate()
    code, messages = end(process)
    assert addresses == {"0100007F"}  # 127.0.0.1, since both "machines" are this one.
    assert code == 143 and "Traceback" not in messages, messages
    assert saved_steps(tmp_path)[-1] == len(rows(tmp_path))


def test_run_killed_at_random_moments_ends_bit_identical(cache):
    command = [sys.executable, SCRIPTS / "kill_run.py", "--kills=3", *small(cache, [])]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("identical") == 5
