"""Ends every rank soon after one fails, even those stuck in a collective on another machine.

Rank 0 holds an idle connection to each other rank. A rank that leaves gives its error, or an
empty one if all is well. The kernel closes the connection of a killed process, and
its keep-alive probes find a machine that is gone, however busy Python is.

torchrun and `srun --kill-on-bad-exit` end the ranks too. But they do not say which error began it,
they miss a machine that falls silent, and ranks started over ssh have neither.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mtgraph.distributed.ranks import LOOPBACK, NEWS_SECONDS, Rank
from mtgraph.distributed.signals import Stopped
from mtgraph.distributed.world import CONNECT_SECONDS, World
from mtgraph.errors import UserError

log = logging.getLogger(__name__)
# A silent machine counts as gone after 15 + 5 * 5 seconds.
KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}


@contextmanager
def watchdog(world: World, me: Rank) -> Iterator[None]:
    host = LOOPBACK if me.on_one_machine else me.host
    peers = _accept(world, me.on_one_machine) if world.is_rank_zero else _connect(world, host)
    leaving = threading.Lock()  # Taken by whoever first decides how this process ends.
    for rank in peers:
        threading.Thread(target=_watch, args=(rank, peers, leaving), daemon=True).start()
    reason = ""
    try:
        yield
    except Stopped:
        raise
    except BaseException as error:
        if isinstance(error, RuntimeError):  # As of a collective. A watcher may yet say why.
            time.sleep(NEWS_SECONDS)
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        reason = f"Rank {world.rank} on {socket.gethostname()} failed: {kind}{error}"
        if not isinstance(error, UserError):
            log.exception(reason)  # Now, as srun may kill us once the others have gone.
        raise
    finally:
        leaving.acquire()
        _tell(peers, reason)


def _watch(rank: int, peers: dict[int, socket.socket], leaving: threading.Lock) -> None:
    try:
        with peers[rank], peers[rank].makefile() as lines:
            reason = json.loads(lines.readline())
    except (OSError, ValueError):
        reason = f"Rank {rank} was killed, or its machine is gone."
    if reason and leaving.acquire(blocking=False):
        log.error(reason)
        _tell(peers, reason)
        os._exit(1)


def _tell(peers: dict[int, socket.socket], reason: str) -> None:
    for peer in peers.values():
        with suppress(OSError):
            peer.sendall(json.dumps(reason).encode() + b"\n")


def _accept(world: World, on_one_machine: bool) -> dict[int, socket.socket]:
    both = not on_one_machine and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    peers: dict[int, socket.socket] = {}
    address = LOOPBACK if on_one_machine else "", 0
    server = socket.create_server(address, family=family, backlog=world.size, dualstack_ipv6=both)
    with server:
        server.settimeout(CONNECT_SECONDS)
        world.gather(server.getsockname()[1])
        # Only the ranks know these, so a stray connection is not taken for one.
        passwords = world.gather("")
        while len(peers) < world.size - 1:
            peer = server.accept()[0]
            password = peer.recv(len(passwords[1]), socket.MSG_WAITALL).decode(errors="replace")
            if password in passwords[1:]:
                peers[passwords.index(password)] = _keep_alive(peer)
    return peers


def _connect(world: World, host: str) -> dict[int, socket.socket]:
    password = secrets.token_hex(16)
    port = world.gather(0)[0]
    world.gather(password)
    first = socket.create_connection((host, port), CONNECT_SECONDS)
    first.sendall(password.encode())
    return {0: _keep_alive(first)}


def _keep_alive(peer: socket.socket) -> socket.socket:
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in KEEP_ALIVE.items():
        if hasattr(socket, option):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return peer
