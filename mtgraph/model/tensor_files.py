"""safetensors files that carry their own checksum, so that one rename replaces data and sum.

Such a file may instead list shards beside it. Each of those has some of the tensors, or the next
rows of each. That is how `torch.distributed.checkpoint` lays out safetensors, so it reads them too.
"""

import json
import os
import resource
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

import safetensors
import torch
from torch import Tensor

from mtgraph import storage
from mtgraph.model.folder import shards_of

Rows = slice | EllipsisType
REMEDY = "Copy it again, or use another checkpoint."
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that takes memory only while some rows of it are held. `[...]` gives them all."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Rows], Tensor]

    def __getitem__(self, rows: Rows) -> Tensor:
        return self.read(rows)


Weights = Mapping[str, Tensor | LazyTensor]


class LazyTensors(Mapping[str, Tensor]):
    """Tensors that are made each time that they are asked for, and so need not fit together."""

    def __init__(self, makers: dict[str, Callable[[], Tensor]]) -> None:
        self.makers = makers

    def __getitem__(self, name: str) -> Tensor:
        return self.makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.makers

    def __iter__(self) -> Iterator[str]:
        return iter(self.makers)

    def __len__(self) -> int:
        return len(self.makers)

    def by_rows(self) -> dict[str, LazyTensor]:
        def read(name: str, rows: Rows) -> Tensor:
            return self[name][rows]

        return {name: LazyTensor(t.shape, t.dtype, partial(read, name)) for name, t in self.items()}


def write_tensors(path: Path, tensors: Weights, **metadata: str) -> None:
    """One tensor at a time. The library's writers need them all in memory at once."""
    kinds = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "crc32": "0" * 8, **metadata}}
    size = 0
    for name in sorted(kinds, key=lambda name: (-kinds[name][0].itemsize, name)):  # For alignment.
        (dtype, shape), start = kinds[name], size
        size += dtype.itemsize * shape.numel()
        header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, size]}
    with storage.atomic_file(path) as temporary, temporary.open("wb") as file:
        first, total = len(_packed(header)), _first_sum(metadata)
        for name in sorted(kinds):
            tensor = tensors[name][...].detach().cpu().contiguous()
            file.seek(first + header[name]["data_offsets"][0])
            file.write(_bytes(tensor))
            total = _add_to_checksum(total, name, tensor)
            del tensor
        header["__metadata__"]["crc32"] = f"{total:08x}"
        file.seek(0)
        file.write(_packed(header))


def write_shard(path: Path, number: int, tensors: Weights, rows: Mapping[str, Rows]) -> dict:
    """Write a shard of `path`, with these rows of some tensors. Returns {its name: its checksum}.

    The name has the checksum too, so the shards that `path` now lists stay as they are.
    """
    places = {}
    for name, tensor in tensors.items():
        first = getattr(rows.get(name), "start", 0)
        places[name] = {"saved_offsets": [first * (n == 0) for n in range(len(tensor.shape))]}
    new = path.with_stem(f"{path.stem}-{number:05d}-unlisted")
    write_tensors(new, tensors, DCP_SHARDING_INFO=json.dumps(places))
    total = storage.file_checksum(new)
    return {new.replace(path.with_stem(f"{path.stem}-{number:05d}-{total}")).name: total}


def replace_tensors(path: Path, tensors: Weights, shards: list[str]) -> None:
    """Make `path` hold `tensors` or list `shards`, and remove the shards that it had."""
    write_tensors(path, tensors, **({"shards": json.dumps(shards)} if shards else {}))
    for earlier in path.parent.glob(f"{path.stem}-{'[0-9]' * 5}-{'?' * 8}{path.suffix}"):
        if earlier.name not in shards:
            earlier.unlink()


def read_tensors(path: Path) -> dict[str, Tensor]:
    return {name: tensor[...] for name, tensor in open_tensors(path).items()}


def open_tensors(path: Path, check: bool = True) -> dict[str, LazyTensor]:
    """As they are now, even if a live run replaces them. `check` reads them once, for their sum."""
    head = _File(path)
    if "shards" in head.metadata:  # All stay open, and an average may need thousands.
        with suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        shards = [_File(shard) for shard in shards_of(path, head.metadata)]
    except (storage.DamagedError, ValueError):
        if _File(path).metadata != head.metadata:
            return open_tensors(path, check)
        head.check()
        raise
    parts: dict[str, list[LazyTensor]] = {}
    for file in head, *shards:
        if check:
            file.check()
        for name, tensor in file.tensors().items():
            parts.setdefault(name, []).append(tensor)
    return {name: _joined(own) if own[1:] else own[0] for name, own in parts.items()}


def stored_checksum(path: Path) -> str | None:
    return _File(path).metadata.get("crc32")


class _File:
    """An open safetensors file. The library checks its header, but cannot read just some rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.held = path.open("rb")
            weakref.finalize(self, self.held.close)
            safetensors.safe_open(f"/dev/fd/{self.held.fileno()}", "pt", backend="pread")
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            message = f"{path} is missing, cut short or damaged. {REMEDY}"
            raise storage.DamagedError(message) from error
        size = int.from_bytes(os.pread(self.held.fileno(), 8, 0), "little")
        self.header, self.first = json.loads(os.pread(self.held.fileno(), size, 8)), 8 + size
        self.metadata = self.header.pop("__metadata__", None) or {}

    def tensors(self) -> dict[str, LazyTensor]:
        dtypes, found = {name: dtype for dtype, name in DTYPES.items()}, {}
        for name, entry in sorted(self.header.items()):
            kind = torch.Size(entry["shape"]), dtypes[entry["dtype"]]
            found[name] = LazyTensor(*kind, partial(self._read, entry["data_offsets"][0], *kind))
        return found

    def check(self) -> None:
        """A file that has no checksum is taken as it is."""
        total = _first_sum(self.metadata)
        for name, tensor in self.tensors().items():
            total = _add_to_checksum(total, name, tensor[...])
        if self.metadata.get("crc32") not in (None, f"{total:08x}"):
            raise storage.DamagedError(f"{self.path} is damaged: it fails its checksum. {REMEDY}")

    def _read(self, offset: int, shape: torch.Size, dtype: torch.dtype, rows: Rows) -> Tensor:
        if rows is not ...:
            chosen = range(shape[0])[rows]
            offset += chosen.start * shape[1:].numel() * dtype.itemsize
            shape = torch.Size([len(chosen), *shape[1:]])
        tensor = torch.empty(shape, dtype=dtype)
        self.held.seek(self.first + offset)
        if self.held.readinto(_bytes(tensor)) < tensor.nbytes:
            raise storage.DamagedError(f"{self.path} is cut short. {REMEDY}")
        return tensor


def _joined(parts: list[LazyTensor]) -> LazyTensor:
    shape = torch.Size([sum(part.shape[0] for part in parts), *parts[0].shape[1:]])

    def read(rows: Rows) -> Tensor:
        start, stop, _ = (slice(None) if rows is ... else rows).indices(shape[0])
        found = []
        for part in parts:
            found.append(part[max(start, 0) : max(stop, 0)])
            start, stop = start - part.shape[0], stop - part.shape[0]
        return torch.cat(found)

    return LazyTensor(shape, parts[0].dtype, read)


def _first_sum(metadata: Mapping[str, str]) -> int:
    return zlib.crc32(metadata.get("shards", "").encode())


def _add_to_checksum(total: int, name: str, tensor: Tensor) -> int:
    total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
    return zlib.crc32(_bytes(tensor), total)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _packed(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
