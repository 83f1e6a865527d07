"""Which process of a run this is, as told by whatever started it.

submitit's TorchDistributedEnvironment does the same under srun, but takes its port from the job
alone, so that two steps of one job would meet each other.
"""

import functools
import os
import re
import subprocess
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

# Below the ports that Linux hands out to outgoing connections.
PORTS = range(20_000, 32_000)
LOOPBACK = "127.0.0.1"
# A failure waits this long for news of another rank's death, which would be its cause.
NEWS_SECONDS = 2


@dataclass(frozen=True)
class Rank:
    """One process's place in a run, and where it meets the others."""

    number: int = 0
    size: int = 1
    local: int = 0
    host: str = "localhost"
    port: int = 0
    # Then nothing listens beyond the loopback interface.
    on_one_machine: bool = True
    # Ranks that we start ourselves meet in a file, and need no free port.
    meeting_file: str | None = None

    @property
    def meeting_url(self) -> str:
        if self.meeting_file:
            return f"file://{self.meeting_file}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


def given_rank(env: Mapping[str, str] = os.environ) -> Rank | None:
    """The rank that torchrun or srun gave this process, if either did."""
    if all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        number, size, local = env["RANK"], env["WORLD_SIZE"], env.get("LOCAL_RANK", "0")
        host, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        is_local = env.get("LOCAL_WORLD_SIZE") == size or host in ("localhost", LOOPBACK)
        return Rank(int(number), int(size), int(local), host, port, is_local)
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have a step.
    size = env.get("SLURM_STEP_NUM_TASKS", "1")
    if int(size) == 1:
        return None
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    step = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}.{env.get('SLURM_RESTART_COUNT', 0)}"
    port = int(env.get("MASTER_PORT", PORTS[zlib.crc32(step.encode()) % len(PORTS)]))
    is_local = env.get("SLURM_STEP_NUM_NODES", "1") == "1"
    host = env.get("MASTER_ADDR") or (first_node if is_local else _node_address(first_node))
    return Rank(
        int(env["SLURM_PROCID"]), int(size), int(env["SLURM_LOCALID"]), host, port, is_local
    )


@functools.cache
def _node_address(node: str) -> str:
    """Where SLURM itself reaches a node, whose name need not be a host's."""
    try:
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):  # A container has no scontrol.
        return node
    found = re.search(r"\bNodeAddr=(\S+)", shown.stdout.decode(errors="replace"))
    return found[1] if found else node
