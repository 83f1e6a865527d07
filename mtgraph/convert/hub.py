"""The files of a Hugging Face model, from a folder or from the Hub."""

import json
import pickle
import shutil
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from tqdm import tqdm

from mtgraph.errors import UserError, require
from mtgraph.model.tensor_files import LazyTensors

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class _LateBar(tqdm):
    """A progress bar that shows only after two seconds, and so not for files in the cache."""

    def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})

    def display(self, *arguments: Any, **options: Any) -> bool:
        # The library also redraws its bars by hand, which `delay` does not hold back.
        is_late = self.format_dict["elapsed"] >= self.delay
        return is_late and super().display(*arguments, **options)


class Repository:
    """A Hugging Face model at one revision, whose files are downloaded when they are needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision, self.folder = name, revision, Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        self._unpickled: dict[str, dict[str, Tensor]] = {}  # The last such file that was read.
        if self.is_local and revision:
            raise UserError(f"{name} is a folder, and has no revisions. Leave out {revision}.")
        if not self.is_local and (self.folder.exists() or name.startswith(("/", ".", "~"))):
            raise UserError(f"{name} is not a folder. Name the folder that holds {CONFIG}.")
        if CONFIG not in self.fetch([CONFIG, GENERATION_CONFIG]):
            raise UserError(
                f"{name} has no {CONFIG}. Name a whole model, as save_pretrained writes it."
            )

    @property
    def origin(self) -> dict[str, Any]:
        name = str(self.folder.resolve()) if self.is_local else self.name
        return {"name": name, "revision": self.revision}

    def fetch(self, names: Sequence[str]) -> dict[str, Path]:
        """Those of the files that the model has."""
        if not self.is_local:
            self.folder = self._download(names)
            # The commit, so that later files are of the same one.
            self.revision = self.folder.name
        return {name: self.folder / name for name in names if (self.folder / name).is_file()}

    def read_json(self, name: str) -> dict[str, Any]:
        """A file that was fetched. Empty if the model has none."""
        path = self.folder / name
        try:
            return {**json.loads(path.read_bytes())} if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise self.damaged(name) from error

    def check_disk(self, size: int, output: Path | None) -> None:
        """Refuse weights of `size` bytes if they do not fit in the cache and in `output`."""
        held = sum(
            p.stat().st_size for name in WEIGHTS for p in self.folder.glob(f"*{Path(name).suffix}")
        )
        needs = [] if self.is_local else [(self.folder, max(size - held, 0), "set HF_HOME to")]
        needs += [(output, size, "choose")] if output else []
        for folder, _, remedy in needs:
            total = sum(n for other, n, _ in needs if other.stat().st_dev == folder.stat().st_dev)
            if total > (free := shutil.disk_usage(folder).free):
                raise UserError(
                    f"{self.name} needs {total / 2**30:,.1f} GiB on the disk of {folder}, which "
                    f"has {free / 2**30:,.1f} GiB free. Make room, or {remedy} a folder on "
                    "another disk."
                )

    def read_weights(self) -> LazyTensors:
        """Each maps its file, and so takes memory only while it is held."""
        for whole in WEIGHTS:
            index = f"{whole}.index.json"
            if found := self.fetch([whole, index]):
                names = [whole]
                if whole not in found:
                    names = sorted({*self.read_json(index).get("weight_map", {}).values()})
                    self.fetch(names)
                files = {key: name for name in names for key in self._read(name)}
                return LazyTensors({k: partial(self._read, name, k) for k, name in files.items()})
        raise UserError(
            f"{self.name} has neither {' nor '.join(WEIGHTS)}. Load it in transformers, and "
            "import what save_pretrained writes."
        )

    def damaged(self, name: str) -> UserError:
        remedy = "Copy it again." if self.is_local else "Delete it, and it is downloaded again."
        return UserError(f"{self.folder / name} is missing or damaged. {remedy}")

    def _read(self, name: str, key: str | None = None) -> Any:
        """One tensor of a file, or else the names of all."""
        path = self.folder / name
        try:
            if path.suffix == ".safetensors":
                with safetensors.safe_open(path, "pt") as file:
                    return file.keys() if key is None else file.get_tensor(key)
            if name not in self._unpickled:
                self._unpickled.clear()
                # The one pickle that we open. This loader builds tensors, and runs no code.
                can_map = zipfile.is_zipfile(path)
                self._unpickled[name] = {**torch.load(path, "cpu", weights_only=True, mmap=can_map)}
            return list(self._unpickled[name]) if key is None else self._unpickled[name][key]
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} is damaged, or holds more than weights and could run code. Use a copy "
                f"of the model that has {WEIGHTS[0]}."
            ) from error
        except Exception as error:  # Neither reader has one error for a file that is cut short.
            raise self.damaged(name) from error

    def _download(self, names: Sequence[str]) -> Path:
        hub = require("huggingface_hub", "pretrained")
        try:
            folder = hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=list(names), tqdm_class=_LateBar
            )
        except Exception as error:  # Its HTTP library differs by version, and so do the errors.
            raise UserError(self._explain(error, hub.errors)) from error
        return Path(folder)

    def _explain(self, error: Exception, errors: Any) -> str:
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.name} is gated. Accept its terms on its page at Hugging Face, then log in "
                "with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{self.name} is neither a folder nor a public model at Hugging Face. Check the "
                "name. For a private model, log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision}. Name a branch, tag or commit."
        if isinstance(error, OSError) and error.errno and error.filename:
            return f"{error.filename}: {error.strerror}. Set HF_HOME to another folder."
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")[:200]
        if isinstance(error, errors.LocalEntryNotFoundError):
            return (
                f"{self.name} is not in the cache, and Hugging Face did not send it ({reason}). "
                "Check the network and HF_HUB_OFFLINE, or name a folder that holds the model."
            )
        return f"The download of {self.name} broke off ({reason}). Run the same command again."
