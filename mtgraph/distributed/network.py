"""The network interface over which the ranks reach each other.

Left to itself, gloo offers its peers whatever the host's name resolves to, and Debian makes that
127.0.1.1. So each rank goes by the connection to the meeting point, which is known to work.
"""

import socket
from ipaddress import ip_address

import psutil
import torch.distributed as dist

from mtgraph.distributed.ranks import LOOPBACK, Rank

CONNECT_SECONDS = 60


def own_address(store: dist.Store, me: Rank) -> str:
    """The address at which the other ranks can reach this one. Every rank must call this."""
    with socket.create_connection((me.host, me.port), CONNECT_SECONDS) as probe:
        ours, theirs = probe.getsockname()[0], probe.getpeername()[0]
    # The meeting point's own machine learns its address from a rank that came from outside.
    is_outside = ours != theirs and not ip_address(theirs).is_loopback
    if is_outside:
        store.compare_set("reached_at", "", theirs)
    if store.add("probed", 1) == me.size:
        store.compare_set("reached_at", "", LOOPBACK)
    return ours if is_outside else store.get("reached_at").decode()


def interface_with(address: str) -> str | None:
    """None if no interface has it, as behind a router that translates addresses."""
    for name, entries in psutil.net_if_addrs().items():
        if address.partition("%")[0] in (entry.address.partition("%")[0] for entry in entries):
            return name
    return None
