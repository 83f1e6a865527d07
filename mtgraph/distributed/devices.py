"""Which device a rank takes, and the refusal of a job that would waste the GPUs it asked for."""

import logging
import os
import re
import socket
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from mtgraph.distributed.affinity import allowed_cpus
from mtgraph.errors import UserError

log = logging.getLogger(__name__)
# Which of them SLURM sets depends on its release, and on how the GPUs were asked for.
SLURM_GPU_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")
SLURM_GPU_LISTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


class Seat(NamedTuple):
    """Where a rank runs. `gpu` is a UUID, as a rank that sees only its own GPU calls it 0."""

    host: str
    cpus: list[int]
    gpu: str | None = None


def take_device(local_rank: int) -> torch.device:
    if wastes_gpus():
        if _slurm_gave_gpus():
            raise UserError(
                f"SLURM gave this job GPUs, but {why_no_gpu()} To train on the CPU all the same, "
                "set CUDA_VISIBLE_DEVICES to nothing."
            )
        log.warning(f"This trains on the CPU, since {why_no_gpu()}")
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def why_no_gpu() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build."
    return (
        f"torch finds no usable GPU on {socket.gethostname()}. Check `nvidia-smi` there, and that "
        f"its driver supports CUDA {torch.version.cuda}."
    )


def wastes_gpus() -> bool:
    """Whether there are signs of a GPU that torch cannot use, and that was not hidden from it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or torch.cuda.is_available():
        return False
    is_named = bool(re.match(r"\d|GPU-|MIG-", visible or ""))
    is_present = Path("/dev/nvidia0").exists() and "SLURM_JOB_ID" not in os.environ
    return is_named or is_present or _slurm_gave_gpus()


def _slurm_gave_gpus() -> bool:
    counts = (os.environ.get(name, "0").rpartition(":")[2] for name in SLURM_GPU_COUNTS)
    return any(count != "0" for count in counts) or any(map(os.environ.get, SLURM_GPU_LISTS))


def seat_of(device: torch.device) -> Seat:
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    return Seat(socket.gethostname(), allowed_cpus(), gpu)


def check_seats(seats: list[Seat], rank: int) -> None:
    """Either no rank has a GPU, or each has its own. Every rank comes to the same verdict."""
    taken = {(seat.host, seat.gpu) for seat in seats if seat.gpu}
    if not taken:
        return
    if without := sorted({seat.host for seat in seats if not seat.gpu}):
        raise UserError(
            f"Some ranks have a GPU, but not those on {', '.join(without)}. Run `mtgraph doctor` "
            "there, or leave those machines out."
        )
    gpus = Counter(host for host, _ in taken)
    for host, ranks in Counter(seat.host for seat in seats).items():
        if ranks > gpus[host]:
            raise UserError(
                f"{ranks} ranks on {host} share {gpus[host]} GPUs. Start one rank for each GPU."
            )
    given, (host, cpus, _) = os.environ.get("SLURM_GPUS_ON_NODE", ""), seats[0]
    if rank == 0 and given.isdigit() and int(given) > gpus[host]:
        log.warning(
            f"SLURM gave this job {given} GPUs on {host}, and it uses {gpus[host]}. Start one task "
            f"for each, with --ntasks-per-node={given}."
        )
    if rank == 0 and len(cpus) == 1:
        log.warning(
            "This rank has one core, too few to keep a GPU busy. Ask SLURM for 4, with "
            "cluster.cpus_per_task or --cpus-per-task."
        )
