"""COMET, from the package unbabel-comet.

Its checkpoints are pickles, which its own loader may run. Ours reads only their tensors and plain
values. Its `predict` starts a Lightning trainer, which would take a SLURM job for its own, so the
batches are ours too.
"""

import inspect
import logging
import pickle
import warnings
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mtgraph.errors import UserError, require
from mtgraph.metrics.metric import Lines, SentenceMean

DEFAULT_MODEL = "Unbabel/wmt22-comet-da"
SETTINGS, CHECKPOINT = "hparams.yaml", "checkpoints/model.ckpt"
TOKEN_KEYS = "input_ids", "attention_mask"
BATCH = 16


class Comet(SentenceMean):
    """`comet`, or `comet:MODEL` with a folder or a name at Hugging Face."""

    def __init__(self, name: str, device: str | None) -> None:
        self.name, self.device = name, device
        self.model = name.partition(":")[2] or DEFAULT_MODEL
        self.title = "COMET" + name.removeprefix("comet")
        try:
            self.version = metadata.version("unbabel-comet")
        except metadata.PackageNotFoundError:
            raise UserError("COMET needs a package. Run: pip install 'mtgraph[comet]'") from None
        self.folder = _folder(self.model)

    def measure(self, sources: Lines, hypotheses: Lines, references: Lines) -> list[float]:
        import torch

        network = self._network()
        # Stripped, as by comet-score.
        samples = [
            {"src": source.strip(), "mt": hypothesis.strip(), "ref": reference.strip()}
            for source, hypothesis, reference in zip(sources, hypotheses, references, strict=True)
        ]
        order = sorted(range(len(samples)), key=lambda index: len(samples[index]["src"]))
        scores: dict[int, float] = {}
        for start in range(0, len(order), BATCH):
            indices = order[start : start + BATCH]
            batch = network.prepare_for_inference([samples[index] for index in indices])
            with torch.no_grad():
                batch = network.transfer_batch_to_device(batch, network.device, 0)
                found = network.predict_step(batch).scores.tolist()
            scores.update(zip(indices, found, strict=True))
        return [scores[index] for index in range(len(samples))]

    def pair_scores(self, source: str, texts: Lines) -> np.ndarray:
        """The usual kind of model reads each text alone, so each is encoded once for all pairs."""
        import torch

        network = self._network()
        if type(network).__name__ != "RegressionMetric":
            return super().pair_scores(source, texts)
        lines, embedded = [text.strip() for text in (source, *texts)], []
        with torch.no_grad():
            for start in range(0, len(lines), BATCH):
                batch = network.encoder.prepare_sample(lines[start : start + BATCH])
                tokens, mask = (batch[key].to(network.device) for key in TOKEN_KEYS)
                embedded.append(network.get_sentence_embedding(tokens, mask))
            of_source, of_texts = torch.cat(embedded).split([1, len(texts)])
            rows = [
                network.estimate(of_source.expand_as(of_texts), own.expand_as(of_texts), of_texts)
                for own in of_texts
            ]
        return np.array([row.score.tolist() for row in rows])

    def signature(self, references: int) -> str:
        return f"nrefs:{references}|model:{self.model}|version:{self.version}"

    @property
    def fingerprint(self) -> Any:
        # Not a hash, since the checkpoint has gigabytes. Any write moves the change time.
        files = [(self.folder / name).stat() for name in (SETTINGS, CHECKPOINT)]
        return str(self.folder), self.version, *((s.st_size, s.st_ctime_ns) for s in files)

    def _network(self) -> Any:
        import torch

        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        return _load(self.folder, self.fingerprint).to(device)


def _folder(model: str) -> Path:
    folder = Path(model).expanduser()
    folder = folder if folder.exists() else _download(model)
    if not all((folder / name).is_file() for name in (SETTINGS, CHECKPOINT)):
        raise UserError(
            f"{model} is no COMET model. Name a folder with {SETTINGS} and {CHECKPOINT}."
        )
    return folder.resolve()


@cache  # A run scores many times, and asks the hub once.
def _download(model: str) -> Path:
    hub = require("huggingface_hub", "comet")
    try:
        return Path(hub.snapshot_download(model, allow_patterns=[SETTINGS, CHECKPOINT]))
    except Exception as error:  # Its HTTP library differs by version, and so do the errors.
        raise UserError(
            f"The COMET model {model} is no folder, and Hugging Face did not send it "
            f"({_first_line(error)}). Check the name, or give a copy as comet:FOLDER."
        ) from error


@cache
def _load(folder: Path, _fingerprint: Any) -> Any:
    import torch

    kinds = _import_models().str2model
    try:
        described = yaml.safe_load((folder / SETTINGS).read_bytes())
        kind = kinds[described["class_identifier"]]
        checkpoint = torch.load(folder / CHECKPOINT, "cpu", weights_only=True)
        settings = checkpoint["hyper_parameters"] | {"load_pretrained_weights": False}
        if described.get("layer_transformation") == "sparsemax_patch":  # As COMET's loader does.
            settings["layer_transformation"] = "softmax"
        taken = inspect.signature(kind).parameters
        network = kind(**{key: value for key, value in settings.items() if key in taken})
        missing = network.load_state_dict(checkpoint["state_dict"], strict=False).missing_keys
    except pickle.UnpicklingError:
        raise UserError(
            f"{folder / CHECKPOINT} is damaged, or holds more than tensors and plain values, so "
            "that loading it could run code. Use another COMET model."
        ) from None
    except Exception as error:  # From torch, transformers, or the download of its tokeniser.
        raise UserError(f"COMET cannot load {folder}: {_first_line(error)}.") from error
    if untrained := [name for name, _ in network.named_parameters() if name in missing]:
        raise UserError(f"{folder / CHECKPOINT} lacks the weight {untrained[0]}. Copy it again.")
    return network.eval()


def _import_models() -> Any:
    """Without the package's warnings, and without its taking over the root logger."""
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return require("comet.models", "comet")
    finally:
        root.removeHandler(placeholder)


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:200].rstrip('.')}"
