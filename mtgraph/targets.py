"""A function or class that a config names under `_target_`, and the settings given beside it."""

import inspect
import pkgutil
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mtgraph.errors import UserError, suggest


class Target:
    """The imported callable of the config section `key`, such as graph or loss.

    `arguments` are what mtgraph passes to it, by name; it may leave out those in `optional`.
    Every other parameter is a setting, which users give as KEY.NAME=VALUE.
    """

    def __init__(
        self,
        key: str,
        config: Mapping[str, Any],
        arguments: Collection[str],
        optional: Collection[str] = (),
    ) -> None:
        if not config.get("_target_"):
            raise UserError(f"{key}._target_ needs a value. Name your code as module.name.")
        self.key, self.name = key, str(config["_target_"])
        self.function, parameters = self._import()
        if missing := [name for name in arguments if name not in parameters]:
            wanted = " and ".join(f"`{name}`" for name in missing)
            raise UserError(f"{self} must take the argument{'s' * (len(missing) > 1)} {wanted}.")
        self.defaults = {name: parameter.default for name, parameter in parameters.items()}
        self.takes = {name for name in (*arguments, *optional) if name in parameters}
        self.settings = {
            name: config.get(name, parameter.default)
            for name, parameter in parameters.items()
            if name not in self.takes
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }
        for name in config.keys() - self.settings.keys() - {"_target_"}:
            hint = suggest(name, self.settings) if self.settings else "It has none."
            raise UserError(f"{key}.{name} is not a setting of {self.name}. {hint}")
        for name, value in self.settings.items():
            if value is inspect.Parameter.empty:
                raise UserError(
                    f"{self.name} needs a value for {name}. mtgraph can pass it only "
                    f"{', '.join([*arguments, *optional])}. Is {name} a setting? Add "
                    f"{key}.{name}=VALUE."
                )

    def __str__(self) -> str:
        return f"{self.key}._target_={self.name}"

    @property
    def config(self) -> dict[str, Any]:
        """With the defaults filled in, so that what is stored does not depend on them."""
        storable = {name: value for name, value in self.settings.items() if _is_plain(value)}
        return {"_target_": self.name, **storable}

    def __call__(self, **arguments: Any) -> Any:
        given = {name: value for name, value in arguments.items() if name in self.takes}
        return self.function(**given, **self.settings)

    def _import(self) -> tuple[Callable[..., Any], Mapping[str, inspect.Parameter]]:
        module, _, name = self.name.rpartition(".")
        try:
            function = pkgutil.resolve_name(f"{module}:{name}")
            return function, inspect.signature(function).parameters
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise UserError(
                f"{self} cannot be imported ({error}). Name a function or class as module.name, "
                "with the module in the current folder or on PYTHONPATH."
            ) from None
        except Exception as error:
            raise UserError(f"{self} cannot be imported: {locate(error)}") from None


@contextmanager
def reported(target: Target) -> Iterator[None]:
    """Turn an error in a user's code into a message that names its file and line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{target} failed: {locate(error)}") from error


def locate(error: BaseException) -> str:
    """An error in a user's code as one line, with the last place in that code that it passed."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}."
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (__file__.removesuffix("targets.py"), "site-packages", "importlib", "pkgutil")
    own = [frame for frame in frames if not any(part in frame.filename for part in libraries)]
    frame = (own or frames)[-1]
    problem = str(error).partition("\n")[0]
    return f"{frame.filename}, line {frame.lineno} raised {type(error).__name__}({problem!r})."


def _is_plain(value: Any) -> bool:
    """Whether JSON can hold it. A default such as a function is left to the code."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return value is None or isinstance(value, str | int | float)
