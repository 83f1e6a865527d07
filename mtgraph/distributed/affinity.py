"""The cores on which a rank computes."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Core:
    """A physical core."""

    numa_node: int
    cpus: tuple[int, ...]  # Its hardware threads.


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cores_of(cpus: list[int], system: Path = Path("/sys/devices/system/cpu")) -> list[Core]:
    """Physical cores, in the order of their NUMA nodes."""
    threads = defaultdict(list)
    for cpu in cpus:
        folder = system / f"cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        siblings = folder / "topology/thread_siblings_list"
        threads[node, siblings.read_text() if siblings.exists() else str(cpu)].append(cpu)
    return sorted(Core(node, tuple(members)) for (node, _), members in threads.items())


def share(cores: list[Core], index: int, count: int) -> list[Core]:
    """The cores of rank `index` of `count`; all on one NUMA node if each node gets a rank."""
    homes = [cores[(2 * rank + 1) * len(cores) // (2 * count)].numa_node for rank in range(count)]
    if set(homes) == {core.numa_node for core in cores}:
        home = homes[index]
        cores = [core for core in cores if core.numa_node == home]
        index, count = homes[:index].count(home), homes.count(home)
    start = index * len(cores) // count
    return cores[start : max(start + 1, (index + 1) * len(cores) // count)]


def bind(cores: list[Core]) -> int:
    """Keep every thread of this process on `cores`; returns how many should compute."""
    if hasattr(os, "sched_setaffinity"):
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # It may have ended.
                os.sched_setaffinity(int(thread.name), [cpu for c in cores for cpu in c.cpus])
                if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                    # It spins on a lock, so it must not take the core from the lock's holder.
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(len(cores), int(asked)) if asked.isdigit() and int(asked) else len(cores)
