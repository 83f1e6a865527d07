"""What can be said of any config key: whether its value is possible, and its part in a run."""

from collections.abc import Collection
from dataclasses import field
from enum import Enum, auto
from typing import Any

from mtgraph.errors import UserError, suggest


class Checks:
    """Refuses impossible values of one config section, naming the key as users type it."""

    def __init__(self, section: str, config: Any) -> None:
        self.prefix = f"{section}." if section else ""
        self.config = config

    def that(self, key: str, holds: bool, remedy: str) -> None:
        if not holds:
            value = getattr(self.config, key)
            raise UserError(f"{self.prefix}{key}={value} is not possible. {remedy}")

    def at_least(self, minimum: float, *keys: str) -> None:
        for key, value in self._set_values(keys):
            self.that(key, minimum <= value < float("inf"), f"Use {minimum} or more.")

    def positive(self, *keys: str) -> None:
        for key, value in self._set_values(keys):
            self.that(key, 0 < value < float("inf"), "Use a number above 0.")

    def fraction(self, *keys: str) -> None:
        for key, value in self._set_values(keys):
            self.that(key, 0 <= value < 1, "Use a number from 0 up to, but not including, 1.")

    def one_of(self, key: str, choices: Collection[str]) -> None:
        value = getattr(self.config, key)
        self.that(key, value in choices, suggest(str(value), choices))

    def _set_values(self, keys: tuple[str, ...]) -> list[tuple[str, float]]:
        values = [(key, getattr(self.config, key)) for key in keys]
        return [(key, value) for key, value in values if value is not None]


class Role(Enum):
    """A key's part in a run, by which resuming, folder names and `compare` all go.

    A key has its section's unless it declares its own.
    """

    WEIGHTS = auto()  # Defines what is trained, so a resume must keep it. The default.
    NUMERICS = auto()  # Such as the precision: part of the folder's name, but a resume may differ.
    RESOURCES = auto()  # Limits and hardware. Changing them continues the same run.
    SCORING = auto()  # Such as the beam: a finished run needs no more steps, but new results.
    BOOKKEEPING = auto()  # Has no effect on any result.


def setting(default: Any, role: Role) -> Any:
    return field(default=default, metadata={"role": role})
