"""Subword vocabularies: sentencepiece BPE, set up so that any text survives a round trip."""

import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import sentencepiece

from mtgraph import storage

PAD, UNK, BOS, EOS = 0, 1, 2, 3
FORMAT_VERSION = 1

RESERVED = 4 + 256  # the special ids, then one id for each byte
_SPACE_MARK = "\u2581"  # sentencepiece's sign for a space
_SAMPLE_CHARACTERS = 1000  # the trainer skips sentences of over 4,192 bytes


class Vocabulary:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    def __len__(self) -> int:
        return len(self._processor)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Ids without BOS or EOS. A leading space makes the first word look like the others."""
        spaced = [" " + line if line else "" for line in lines]
        threads = min(_cores(), 1 + len(lines) // 256)
        encoded = self._processor.encode(spaced, num_threads=threads) if spaced else []
        for index, line in enumerate(spaced):
            if _SPACE_MARK in line:
                encoded[index] = self._encode_with_marks(line)
        return encoded

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        texts = (b"".join(self._bytes[token] for token in ids) for ids in sentences)
        return [text.decode(errors="replace").removeprefix(" ") for text in texts]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._processor.id_to_piece(int(token)) for token in ids]

    @cached_property
    def forbidden(self) -> list[int]:
        """Ids that a decoder must never emit."""
        breaks = [i for i, text in enumerate(self._bytes) if b"\n" in text or b"\r" in text]
        return [PAD, UNK, BOS, *breaks]

    @cached_property
    def _bytes(self) -> list[bytes]:
        learnt = self.pieces(range(RESERVED, len(self)))
        return [
            *[b""] * 4,
            *(bytes([value]) for value in range(256)),
            *(piece.replace(_SPACE_MARK, " ").encode() for piece in learnt),
        ]

    def _encode_with_marks(self, line: str) -> list[int]:
        """Spell a literal space mark in bytes, or it would come back as a space."""
        mark = [4 + value for value in _SPACE_MARK.encode()]
        parts = [self._processor.encode(part) for part in line.split(_SPACE_MARK)]
        return [token for part in parts for token in mark + part][len(mark) :]


@dataclass(frozen=True)
class Subwords:
    source: Vocabulary
    target: Vocabulary

    @property
    def joint(self) -> bool:
        return self.source is self.target

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.source.model + self.target.model).hexdigest()

    def save(self, folder: Path) -> None:
        for name, vocabulary in zip(_names(self.joint), (self.source, self.target), strict=False):
            with storage.atomic_file(folder / name) as partial:
                partial.write_bytes(vocabulary.model)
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
        vocabularies = [Vocabulary(model) for model in models]
        return Subwords(vocabularies[0], vocabularies[-1])


def train_subwords(source: list[str], target: list[str], size: int, joint: bool) -> Subwords:
    """Vocabularies of `size` pieces, or of fewer if the text has no more to give."""
    if joint:
        vocabulary = _train(source + target, size)
        return Subwords(vocabulary, vocabulary)
    return Subwords(_train(source, size), _train(target, size))


def _train(sentences: list[str], size: int) -> Vocabulary:
    # Without this, a script of thousands of characters would not fit a small vocabulary.
    as_bytes = dict.fromkeys(_rare_characters(sentences, keep=(size - RESERVED) * 3 // 4), " ")
    lines = (" " + sentence[:_SAMPLE_CHARACTERS] for sentence in sentences)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.translate(as_bytes) for line in lines) if as_bytes else lines,
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=0.9999,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        pad_id=PAD,
        unk_id=UNK,
        bos_id=BOS,
        eos_id=EOS,
        num_threads=1,  # the count is stored in the model, and merging is serial anyway
        minloglevel=2,
    )
    return Vocabulary(model.getvalue())


def _rare_characters(sentences: list[str], keep: int) -> list[int]:
    """The code points that occur, less the `keep` most frequent."""
    counts = np.zeros(0x110000, np.int64)
    for start in range(0, len(sentences), 20_000):
        text = "".join(sentences[start : start + 20_000]).encode("utf-32-le")
        found = np.bincount(np.frombuffer(text, "<u4"))
        counts[: len(found)] += found
    present = np.flatnonzero(counts)
    return present[np.argsort(-counts[present], kind="stable")][keep:].tolist()


def _names(joint: bool) -> list[str]:
    return ["joint.spm"] if joint else ["source.spm", "target.spm"]


def _cores() -> int:
    # A SLURM job owns only some of its node's cores.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
