"""Noam's schedule, which holds a run until a signal comes, so that no test races its end."""

import signal
import socket
from contextlib import suppress
from pathlib import Path

STEP = 5


def rate(step, peak_rate, warmup_steps, marker):
    """The first rank to reach STEP creates the file `marker`, and waits. No later start does."""
    if step == STEP:
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno())
        with reader, writer:
            with suppress(FileExistsError):
                Path(marker).touch(exist_ok=False)
                reader.recv(1)
            signal.set_wakeup_fd(earlier)
    return peak_rate * min(step / warmup_steps, (warmup_steps / step) ** 0.5)
