"""The user's own code behind some `_target_`s: its checksum and a copy. None of it is imported."""

import ast
import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

MAIN = ("__main__", "__mp_main__")
PLACE = ("__module__", "__firstlineno__")  # Where a class stands says nothing of what it does.
INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
# The file of each imported module, as first seen. A reload gives the module a new spec.
_first_seen: dict[str, tuple[ModuleSpec, bytes]] = {}


def checksum(targets: Iterable[str]) -> str:
    """Empty if all of `targets` are mtgraph's own."""
    return UserCode(targets).checksum


class UserCode:
    """The targets' modules, the user's modules that they import, and what `__main__` defines.

    files: a copy of that code, by relative path.
    stale: the files that were edited after this process imported them.
    """

    def __init__(self, targets: Iterable[str]) -> None:
        self.files: dict[str, bytes] = {}
        self.stale: list[Path] = []
        self._modules: dict[str, list[bytes]] = {}
        self._seen: dict[int, Any] = {}
        defined = []
        for target in sorted(set(targets)):
            module, _, name = target.rpartition(".")
            self._add_module(module, is_target=True)
            value = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            if module in MAIN or getattr(value, "__module__", None) in MAIN:
                defined.append(self._describe(value))
        content = repr([sorted(self._modules.items()), defined]).encode()
        self.checksum = hashlib.sha256(content).hexdigest()[:16] if self._modules or defined else ""

    def _add_module(self, name: str, is_target: bool = False) -> None:
        """Of an installed library, only the file of a target counts."""
        if name in self._modules or name.partition(".")[0] in ("", "mtgraph", *MAIN):
            return
        self._add_module(name.rpartition(".")[0])
        spec = _find(name)
        if not spec or not spec.origin or not (path := Path(spec.origin)).is_file():
            return
        is_installed = any(map(path.is_relative_to, INSTALLED))
        if is_installed and not is_target:
            return
        source = path.read_bytes()
        if name in sys.modules and _first_seen.get(name, [None])[0] is not spec:
            _first_seen[name] = spec, source
        running = _first_seen[name][1] if name in sys.modules else source
        self._modules[name] = [source, running]
        self.stale += [path] * (source != running)
        if not is_installed and path.suffix == ".py":
            is_package = spec.submodule_search_locations is not None
            self.files[name.replace(".", "/") + "/__init__" * is_package + ".py"] = running
            for imported in _imports(running, spec.parent or ""):
                self._add_module(imported)

    def _describe(self, value: Any) -> Any:
        """What a value of `__main__` is now. A notebook has no file, and a script may redefine."""
        if value is None or isinstance(value, str | bytes | int | float | complex | Path):
            return value
        if id(value) in self._seen:
            return list(self._seen).index(id(value))
        self._seen[id(value)] = value
        if isinstance(value, ModuleType):
            self._add_module(value.__name__)
            return value.__name__
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, type | FunctionType) and value.__module__ not in MAIN:
            self._add_module(value.__module__)
            return value.__module__, value.__qualname__
        if isinstance(value, FunctionType):
            with suppress(OSError):  # `python -c` keeps no source.
                source = inspect.getsource(value).encode()
                self.files[f"__main__/{value.__qualname__}.py"] = source
        return [self._describe(part) for part in _parts(value)]


def _parts(value: Any) -> Iterable[Any]:
    """What decides how `value` behaves."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames, *value.co_consts
    if isinstance(value, FunctionType):
        used = {name: value.__globals__.get(name) for name in _names(value.__code__)}
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is still empty.
                cells.append(cell.cell_contents)
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, type):
        return value.__bases__, {k: v for k, v in vars(value).items() if k not in PLACE}
    if hasattr(value, "tolist"):  # An array or a tensor.
        return [repr(value.tolist())]
    return type(value), getattr(value, "__dict__", None)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _find(name: str) -> ModuleSpec | None:
    """Not `find_spec` alone, which would import the packages above the module."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if "." not in name:
        return find_spec(name)
    package = _find(name.rpartition(".")[0])
    folders = package and package.submodule_search_locations
    # By its last part, since a namespace package would look for its parent among the imported.
    found = PathFinder.find_spec(name.rpartition(".")[2], list(folders)) if folders else None
    if found:
        found.name = name
    return found


def _imports(source: bytes, package: str) -> Iterator[str]:
    """The modules that `source` may import, also within its functions."""
    with suppress(SyntaxError, ValueError, ImportError):  # Importing it will report these.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
