"""safetensors files that carry their own checksum, so that one rename replaces data and sum."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from mtgraph import storage


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    on_host, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        # safetensors refuses two names for the same memory, as tied weights have.
        on_host[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    # Not `save_file`, which hides a full disk in its own error and makes the file private.
    content = safetensors.torch.save(on_host, {"crc32": checksum(on_host)})
    with storage.atomic_file(path) as partial:
        partial.write_bytes(content)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A file that has no checksum is taken as it is."""
    remedy = "Copy it again, or use another checkpoint."
    try:
        # By descriptor: safetensors opens a name twice, and a live run may replace it in between.
        with (
            path.open("rb") as held,
            safetensors.safe_open(f"/dev/fd/{held.fileno()}", "pt") as file,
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
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
