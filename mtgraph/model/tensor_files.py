"""safetensors files that carry their own checksum, so that one rename replaces data and sum."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from mtgraph import storage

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


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """One tensor at a time. The library's writers need them all in memory at once."""
    kinds = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "crc32": checksum({})}}
    size = 0
    for name in sorted(kinds, key=lambda name: (-kinds[name][0].itemsize, name)):  # For alignment.
        (dtype, shape), start = kinds[name], size
        size += dtype.itemsize * shape.numel()
        header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, size]}
    with storage.atomic_file(path) as partial, partial.open("wb") as file:
        first, total = len(_packed(header)), 0
        for name in sorted(kinds):
            tensor = tensors[name].detach().cpu().contiguous()
            file.seek(first + header[name]["data_offsets"][0])
            file.write(_bytes(tensor))
            total = _add_to_checksum(total, name, tensor)
            del tensor
        header["__metadata__"]["crc32"] = f"{total:08x}"
        file.seek(0)
        file.write(_packed(header))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Each has memory of its own. A file that has no checksum is taken as it is."""
    remedy = "Copy it again, or use another checkpoint."
    try:
        # By descriptor: safetensors opens a name twice, and a live run may replace it in between.
        with (
            path.open("rb") as held,
            safetensors.safe_open(f"/dev/fd/{held.fileno()}", "pt", backend="pread") as file,
        ):
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            stored = (file.metadata() or {}).get("crc32")
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise storage.DamagedError(f"{path} is missing, cut short or damaged. {remedy}") from error
    if stored is not None and stored != checksum(tensors):
        raise storage.DamagedError(f"{path} is damaged: it fails its checksum. {remedy}")
    return tensors


def checksum(tensors: Mapping[str, Tensor]) -> str:
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = _add_to_checksum(total, name, tensor)
    return f"{total:08x}"


def _add_to_checksum(total: int, name: str, tensor: Tensor) -> int:
    total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
    return zlib.crc32(_bytes(tensor), total)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _packed(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
