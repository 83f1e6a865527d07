"""A model's two tokenizers, and how they are stored."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from mtgraph import storage
from mtgraph.tokenizers.protocol import Framing, Tokenizer
from mtgraph.tokenizers.sentencepiece import SentencePieceTokenizer, train_tokenizer

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Subwords:
    """The tokenizers of a model's source and target, and the special ids around a sentence."""

    source: Tokenizer
    target: Tokenizer
    framing: Framing = field(default_factory=Framing)

    @property
    def joint(self) -> bool:
        return self.source is self.target

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self._models)).hexdigest()

    def for_languages(self, source_lang: str, target_lang: str) -> "Subwords":
        """The same tokenizers, framed for another language pair."""
        return self

    def save(self, folder: Path) -> None:
        for name, model in zip(_names(self.joint), self._models, strict=False):
            with storage.atomic_file(folder / name) as partial:
                partial.write_bytes(model)
        content = {"joint": self.joint, "fingerprint": self.fingerprint}
        storage.write_json(folder / "subwords.json", content, FORMAT_VERSION)

    @staticmethod
    def load(folder: Path) -> "Subwords":
        content = storage.read_json(folder / "subwords.json", FORMAT_VERSION)
        paths = [folder / name for name in _names(bool(content.get("joint")))]
        models = [path.read_bytes() if path.is_file() else b"" for path in paths]
        if hashlib.sha256(models[0] + models[-1]).hexdigest() != content.get("fingerprint"):
            names = " or ".join(map(str, paths))
            raise storage.DamagedError(f"{names} is missing or damaged. Restore it from a copy.")
        tokenizers = [SentencePieceTokenizer(model) for model in models]
        return Subwords(tokenizers[0], tokenizers[-1])

    @property
    def _models(self) -> list[bytes]:
        return [cast(SentencePieceTokenizer, side).model for side in (self.source, self.target)]


def train_subwords(source: list[str], target: list[str], size: int, joint: bool) -> Subwords:
    if joint:
        tokenizer = train_tokenizer(source + target, size)
        return Subwords(tokenizer, tokenizer)
    return Subwords(train_tokenizer(source, size), train_tokenizer(target, size))


def _names(joint: bool) -> list[str]:
    return ["joint.spm"] if joint else ["source.spm", "target.spm"]
