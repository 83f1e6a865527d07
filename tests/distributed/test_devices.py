import pytest
import torch
from command_line import call

from mtgraph.distributed import world
from mtgraph.distributed.devices import Seat, check_seats, take_device
from mtgraph.distributed.ranks import Rank
from mtgraph.errors import UserError

CORES = [0, 1]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("name", ["SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_JOB_GPUS"])
def test_gpus_from_slurm_must_be_usable_or_hidden(no_gpu, monkeypatch, name):
    monkeypatch.setenv(name, "0" if name == "SLURM_JOB_GPUS" else "4")
    with pytest.raises(UserError, match="SLURM gave this job GPUs"):
        take_device(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert take_device(0).type == "cpu"


def test_a_named_gpu_that_torch_cannot_use_is_reported(no_gpu, monkeypatch, messages):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert take_device(0).type == "cpu" and "This trains on the CPU" in messages.text


def test_gpus_in_the_config_must_be_usable(no_gpu, tmp_path, capfd):
    printed = call(capfd, "cluster.gpus_per_node=2", f"run_dir={tmp_path}/run", expect=1)
    assert "asks for GPUs" in printed.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("gpus", "message"),
    [(["x", "x", "y"], "2 ranks on a share 1 GPUs"), (["x", "y", None], "not those on b")],
)
def test_every_rank_refuses_shared_or_missing_gpus(gpus, message):
    seats = [Seat(host, CORES, gpu) for host, gpu in zip("aab", gpus, strict=True)]
    for rank in range(3):
        with pytest.raises(UserError, match=message):
            check_seats(seats, rank)


def test_idle_gpus_and_a_single_core_are_reported(monkeypatch, messages):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    check_seats([Seat("a", CORES, "x"), Seat("a", CORES, "y")], 0)
    assert not messages.text
    check_seats([Seat("a", [0], "x"), Seat("b", [0], "y")], 0)
    assert "--ntasks-per-node=2" in messages.text and "one core" in messages.text


def test_an_error_of_gloo_is_a_message(no_gpu, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "missing")
    me = Rank(0, 2, meeting_file=f"{tmp_path}/meeting")
    with pytest.raises(UserError, match=r"could not meet.*missing.*GLOO_SOCKET_IFNAME"):
        world.join(me).__enter__()
