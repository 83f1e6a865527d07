"""What each config key means for a run. Resuming, folder names and `compare` all go by this."""

from dataclasses import field
from enum import Enum, auto
from typing import Any


class Role(Enum):
    """A key's part in a run. A key has its section's unless it declares its own."""

    WEIGHTS = auto()  # Defines what is trained, so a resume must keep it. The default.
    METHOD = auto()  # Names the run's folder like the above, but may change on a resume.
    EFFORT = auto()  # How long and on what the run goes. Changing it continues the same run.
    ENDING = auto()  # A finished run needs no more steps for it, but new results.
    BOOKKEEPING = auto()  # Has no effect on any result.


def setting(default: Any, role: Role) -> Any:
    return field(default=default, metadata={"role": role})
