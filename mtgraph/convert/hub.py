"""The files of a Hugging Face model, from a folder or from the Hub."""

import json
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from mtgraph.errors import UserError, require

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

    def read_weights(self) -> dict[str, Tensor]:
        for whole in WEIGHTS:
            index = f"{whole}.index.json"
            if found := self.fetch([whole, index]):
                names = [whole]
                if whole not in found:
                    names = sorted({*self.read_json(index).get("weight_map", {}).values()})
                    self.fetch(names)
                return {key: value for name in names for key, value in self._tensors(name).items()}
        raise UserError(
            f"{self.name} has neither {' nor '.join(WEIGHTS)}. Load it in transformers, and "
            "import what save_pretrained writes."
        )

    def damaged(self, name: str) -> UserError:
        remedy = "Copy it again." if self.is_local else "Delete it, and it is downloaded again."
        return UserError(f"{self.folder / name} is missing or damaged. {remedy}")

    def _tensors(self, name: str) -> dict[str, Tensor]:
        path = self.folder / name
        try:
            if path.suffix == ".safetensors":
                return safetensors.torch.load_file(path)
            # The one pickle that we open. This loader builds tensors, and runs no code.
            return {**torch.load(path, map_location="cpu", weights_only=True)}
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
