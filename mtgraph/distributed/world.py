"""The processes of one run, how they meet, and the few ways in which they talk."""

import atexit
import functools
import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from mtgraph.distributed import affinity, devices
from mtgraph.distributed.ranks import LOOPBACK, Rank
from mtgraph.errors import UserError

T = TypeVar("T")
MEETING_TIMEOUT = timedelta(minutes=10)
STEP_TIMEOUT = timedelta(minutes=30)
# The others wait while rank 0 downloads and encodes a corpus. Deaths are noticed elsewhere.
WAITING_TIMEOUT = timedelta(days=1)
CONNECT_SECONDS = 60
LINGER_SECONDS = 0.5
_meetings = itertools.count()


@dataclass
class World:
    """The process group of a run as one rank sees it, with the collectives that training needs."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tensor_group: Any = None
    message_group: Any = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def shard(self, items: list[T]) -> list[T]:
        return items[self.rank :: self.size]

    def start_sum(self, tensor: Tensor) -> dist.Work:
        return dist.all_reduce(tensor, group=self.tensor_group, async_op=True)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.start_sum(tensor).wait()
        return tensor

    def max(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.tensor_group)
        return tensor.tolist()

    def map(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`function(rows)`, with the rows divided among the ranks. It must keep their shape."""
        if self.size == 1:
            return function(rows)
        shares = rows.new_zeros(self.size, -(-len(rows) // self.size), *rows.shape[1:])
        mine = rows[self.rank * shares.shape[1] :][: shares.shape[1]]
        shares[self.rank, : len(mine)] = function(mine)
        dist.all_gather(list(shares), shares[self.rank].clone(), group=self.tensor_group)
        return shares.flatten(0, 1)[: len(rows)]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these with rank 0's."""
        for tensor in tensors if self.size > 1 else []:
            dist.broadcast(tensor, group=self.tensor_group, group_src=0)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. It travels as JSON, so nothing is unpickled."""
        if self.size == 1:
            return [value]
        message = json.dumps(value).encode()
        longest = torch.tensor(len(message))
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self.message_group)
        padded = torch.frombuffer(bytearray(message.ljust(int(longest))), dtype=torch.uint8)
        messages = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(messages, padded, group=self.message_group)
        return [json.loads(received.numpy().tobytes()) for received in messages]

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Do something on rank 0 alone. The others wait, and get its result."""
        results: list[Any] = self.gather(action() if self.is_rank_zero else None)
        return results[0]

    @contextmanager
    def shared_folder(self, context: AbstractContextManager[Path]) -> Iterator[Path]:
        """Rank 0 enters `context` for all, and leaves it once all have finished the block."""
        with ExitStack() as stack:
            yield Path(self.on_rank_zero(lambda: str(stack.enter_context(context))))
            self.gather(None)
        self.gather(None)

    def split(self, groups: list[list[int]]) -> "World":
        """The one of these equally large groups of ranks that this rank is in. All must call."""
        mine = next(group for group in groups if self.rank in group)
        if len(mine) in (1, self.size):
            return self if len(mine) > 1 else World(device=self.device)
        backend = dist.get_backend(self.tensor_group)
        tensors = dist.new_subgroups_by_enumeration(groups, STEP_TIMEOUT, backend)[0]
        messages = dist.new_subgroups_by_enumeration(groups, WAITING_TIMEOUT)[0]
        return World(mine.index(self.rank), len(mine), self.device, tensors, messages)

    def leave(self) -> None:
        """Close the groups and wait for their threads. Every rank must, with no transfer left.

        A thread of gloo that still holds a tensor when Python shuts down aborts the process.
        """
        if self.size > 1:
            # A group's threads end with the last reference to it.
            self.tensor_group = self.message_group = None
            dist.destroy_process_group()


class Agreement:
    """The maximum over the ranks of a few numbers, such as the clock. They never pass a GPU."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.latest: tuple[Tensor, dist.Work] | None = None

    def max(self, values: list[float], may_lag: bool = False) -> list[float]:
        """With `may_lag`, the result is that of the call before, which has had time to arrive."""
        if self.world.size == 1:
            return values
        tensor, earlier = torch.tensor(values, dtype=torch.float64), self.latest
        transfer = dist.all_reduce(
            tensor, dist.ReduceOp.MAX, group=self.world.message_group, async_op=True
        )
        self.latest = tensor, transfer
        if earlier:
            earlier[1].wait()
            if may_lag:
                return earlier[0].tolist()
        transfer.wait()
        return tensor.tolist()


@contextmanager
def join(me: Rank) -> Iterator[World]:
    """Meet the other ranks, and take a device and a share of the cores."""
    device = devices.take_device(me.local)
    if me.size == 1:
        devices.check_seats([devices.seat_of(device)], 0)
        yield World(device=device)
        return
    world = World(me.number, me.size, device, message_group=_meet(me))
    try:
        # Over gloo, which works whatever the devices are: different back ends would hang.
        seats = [devices.Seat(*seat) for seat in world.gather(devices.seat_of(device))]
        devices.check_seats(seats, me.number)
        backend = "nccl" if device.type == "cuda" else "gloo"
        world.tensor_group = dist.new_group(timeout=STEP_TIMEOUT, backend=backend)
        _take_cores(seats, me.number)
        yield world
    except BaseException:
        # To leave now could wait for transfers that the other ranks never finish. So gloo's
        # threads only get a moment to let go of their tensors.
        if world.message_group:
            atexit.register(time.sleep, LINGER_SECONDS)
        raise
    world.leave()


def _meet(me: Rank) -> Any:
    """Connect all ranks over gloo; returns the group for messages."""
    try:
        # The store outlives the jobs of a sweep and torchrun's restarts, so each has its own keys.
        attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
        store = dist.PrefixStore(attempt, _store(me))
        address = LOOPBACK if me.on_one_machine else _own_address(store, me)
        if interface := _interface_with(address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if me.on_one_machine:  # Between machines, NCCL knows better which network is fast.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        dist.init_process_group("gloo", None, MEETING_TIMEOUT, me.size, me.number, store)
        return dist.new_group(timeout=WAITING_TIMEOUT)
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"Rank {me.number} could not meet the others at {me.host}:{me.port}: {reason}. Check "
            "that all ranks started. MASTER_ADDR and MASTER_PORT choose another meeting point, "
            "and GLOO_SOCKET_IFNAME another network interface."
        ) from error


@functools.cache
def _store(me: Rank) -> dist.Store:
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if me.on_one_machine and not me.meeting_file and not is_torchruns:
        # Left to itself, the store listens on every interface.
        is_server = me.number == 0
        listener = socket.create_server((LOOPBACK, me.port)).detach() if is_server else None
        return dist.TCPStore(
            LOOPBACK, me.port, me.size, is_server, MEETING_TIMEOUT, master_listen_fd=listener
        )
    return next(dist.rendezvous(me.meeting_url, me.number, me.size, timeout=MEETING_TIMEOUT))[0]


def _own_address(store: dist.Store, me: Rank) -> str:
    """The address at which the other ranks can reach this one. Every rank must call this.

    Left to itself, gloo offers whatever the host's name resolves to, and Debian makes that
    127.0.1.1. So each rank goes by its connection to the meeting point, which is known to work.
    """
    with socket.create_connection((me.host, me.port), CONNECT_SECONDS) as probe:
        ours, theirs = probe.getsockname()[0], probe.getpeername()[0]
    # The meeting point's own machine learns its address from a rank that came from outside.
    is_outside = ours != theirs and not ip_address(theirs).is_loopback
    if is_outside:
        store.compare_set("reached_at", "", theirs)
    if store.add("probed", 1) == me.size:
        store.compare_set("reached_at", "", LOOPBACK)
    return ours if is_outside else store.get("reached_at").decode()


def _interface_with(address: str) -> str | None:
    """None if no interface has it, as behind a router that translates addresses."""
    for name, entries in psutil.net_if_addrs().items():
        if address.partition("%")[0] in (entry.address.partition("%")[0] for entry in entries):
            return name
    return None


def _take_cores(seats: list[devices.Seat], rank: int) -> None:
    """Ranks that were given the same cores of one machine divide them."""
    host, cpus, _ = seats[rank]
    sharers = [n for n, seat in enumerate(seats) if (seat.host, seat.cpus) == (host, cpus)]
    cores = affinity.share(affinity.cores_of(cpus), sharers.index(rank), len(sharers))
    torch.set_num_threads(affinity.bind(cores))
