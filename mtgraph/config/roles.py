"""What each config key means for a run. Resuming, folder names and `compare` all go by this."""

from dataclasses import field
from enum import Enum, auto
from typing import Any


class Role(Enum):
    """A key's part in a run. A key has its section's unless it declares its own."""

    WEIGHTS = auto()  # Defines what is trained, so a resume must keep it. The default.
    NUMERICS = auto()  # Such as the precision: part of the folder's name, but a resume may differ.
    RESOURCES = auto()  # Limits and hardware. Changing them continues the same run.
    SCORING = auto()  # Such as the beam: a finished run needs no more steps, but new results.
    BOOKKEEPING = auto()  # Has no effect on any result.


def setting(default: Any, role: Role) -> Any:
    return field(default=default, metadata={"role": role})
