"""Turns each way of asking SLURM for GPUs into the same request: one task for each, with cores."""

import re
from typing import Any

from mtgraph.config.training import MAX_PROCESSES
from mtgraph.errors import UserError

# For the training loop, the thread that builds batches, NCCL's own thread, and saving.
CORES_PER_GPU = 4
GPU_KEYS = ("gres", "gpus_per_node", "gpus", "gpus_per_task")
SIZE_KEYS = ("nodes", "ntasks_per_node", "cpus_per_task", "cpus_per_gpu")
# With these, SLURM would decide how many tasks or GPUs a node gets.
UNSUPPORTED = (
    *("ntasks", "ntasks_per_gpu", "ntasks_per_socket"),
    *("gpus_per_socket", "tres_per_task"),
)


def place_tasks(wanted: dict[str, Any], nproc: int | None) -> int:
    """Set the tasks and cores in submitit's parameters. Returns the GPUs on each node."""
    _take_from_additional(wanted)
    tasks = wanted["ntasks_per_node"] if wanted["ntasks_per_node"] > 1 else nproc
    asked = _gpu_requests(wanted, tasks or 1)
    if len({count for _, count in asked.values()}) > 1:
        shown = " and ".join(f"{key}={wanted[key]}" for key in asked)
        raise UserError(f"{shown} ask for different numbers of GPUs. Leave out one of them.")
    kind, gpus = next(iter(asked.values()), ("", 0))
    if gpus > MAX_PROCESSES:
        raise UserError(
            f"The job asks for {gpus:,} GPUs on a node. The limit is {MAX_PROCESSES:,}."
        )
    if gpus and {tasks, nproc} - {None, gpus}:
        key = "hydra.launcher.tasks_per_node" if nproc in (None, gpus) else "trainer.nproc"
        raise UserError(
            f"The job asks for {gpus} GPUs on a node, and each gets one process. Leave out {key}, "
            "or ask for that many GPUs with cluster.gpus_per_node."
        )
    wanted["ntasks_per_node"] = gpus or tasks or 1
    # Under gpus_per_task a task sees only its own GPU, which keeps NCCL from using NVLink.
    for key in GPU_KEYS[1:]:
        wanted.pop(key, None)
    if gpus:
        if "gres" not in asked:
            wanted["gpus_per_node"] = f"{kind}{gpus}"
        wanted.setdefault("cpus_per_task", wanted.pop("cpus_per_gpu", CORES_PER_GPU))
    return gpus


def _take_from_additional(wanted: dict[str, Any]) -> None:
    """additional_parameters goes to sbatch as it is, and overrules the other keys there."""
    additional = wanted.get("additional_parameters", {})
    for name in list(additional):
        key, shown = name.replace("-", "_"), f"hydra.launcher.additional_parameters.{name}"
        if key in UNSUPPORTED:
            raise UserError(
                f"{shown} is not supported. Use cluster.nodes, with cluster.gpus_per_node or "
                "trainer.nproc."
            )
        if key in SIZE_KEYS and not re.fullmatch(r"[1-9]\d{0,8}", str(additional[name])):
            raise UserError(f"{shown}={additional[name]} is not possible. Give one number above 0.")
        if key in SIZE_KEYS + GPU_KEYS:
            wanted[key] = (int if key in SIZE_KEYS else str)(additional.pop(name))


def _gpu_requests(wanted: dict[str, Any], tasks: int) -> dict[str, tuple[str, int]]:
    """For each key that asks for GPUs: their type, such as "a100:" or "", and a node's count."""
    asked = {}
    for key in GPU_KEYS:
        entries = str(wanted.get(key, 0)).split(",")
        if key == "gres":  # Such as gpu:a100:4,nvme:100.
            found = (re.fullmatch(r"(?:gres[:/])?gpu(?:[:=](.*))?", e.strip()) for e in entries)
            entries = [match[1] or "1" for match in found if match]
            entries = [e if re.search(r"(^|:)-?\d+$", e) else f"{e}:1" for e in entries] or ["0"]
        match = re.fullmatch(r"([\w.-]+:)?(\d{1,9})", ",".join(entries))
        if not match:
            raise UserError(
                f"{key}={wanted[key]} is not possible. Ask for a number of GPUs of one type, as in "
                "cluster.gpus_per_node=4 or hydra.launcher.gres=gpu:a100:4."
            )
        count = int(match[2]) * (tasks if key == "gpus_per_task" else 1)
        if key == "gpus":
            count, rest = divmod(count, wanted["nodes"])
            if rest:
                raise UserError(
                    f"gpus={wanted[key]} cannot be divided evenly among {wanted['nodes']} nodes. "
                    "Use cluster.gpus_per_node."
                )
        if count:
            asked[key] = match[1] or "", count
    return asked
