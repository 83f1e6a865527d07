"""Our own tokenizer: sentencepiece BPE, set up so that any text survives a round trip."""

import io
import os
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import sentencepiece

from mtgraph.tokenizers.protocol import BOS, EOS, PAD, SPACE_MARK, UNK, spelt_by, without_spaces

RESERVED = 4 + 256  # the special ids, then one id for each byte
_SAMPLE_CHARACTERS = 1000  # the trainer skips sentences of over 4,192 bytes


class SentencePieceTokenizer:
    """A `Tokenizer` that we trained. It spells an unseen character in bytes."""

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
            if SPACE_MARK in line:
                encoded[index] = self._encode_with_marks(line)
        return encoded

    def offsets(self, line: str, ids: Sequence[int]) -> np.ndarray:
        return without_spaces(spelt_by([len(self._bytes[i]) for i in ids], " " + line) - 1, line)

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        texts = (b"".join(self._bytes[token] for token in ids) for ids in sentences)
        return [text.decode(errors="replace").removeprefix(" ") for text in texts]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._processor.id_to_piece(int(token)) for token in ids]

    def knows(self, character: str) -> bool:
        piece = character.replace(" ", SPACE_MARK)
        return character != SPACE_MARK and self._processor.piece_to_id(piece) >= RESERVED

    def normalize(self, text: str) -> str:
        return text

    @cached_property
    def forbidden(self) -> list[int]:
        breaks = [i for i, text in enumerate(self._bytes) if b"\n" in text or b"\r" in text]
        return [PAD, UNK, BOS, *breaks, *self.tags.values()]

    @cached_property
    def tags(self) -> dict[str, int]:
        """The ids of the language and corpus tags. No text is ever encoded as one."""
        rows = [row for row in range(RESERVED, len(self)) if self._processor.is_control(row)]
        return dict(zip(self.pieces(rows), rows, strict=True))

    @cached_property
    def _bytes(self) -> list[bytes]:
        learnt = self.pieces(range(RESERVED, len(self)))
        return [
            *[b""] * 4,
            *(bytes([value]) for value in range(256)),
            *(b"" if p in self.tags else p.replace(SPACE_MARK, " ").encode() for p in learnt),
        ]

    def _encode_with_marks(self, line: str) -> list[int]:
        """Spell a literal space mark in bytes, or it would come back as a space."""
        mark = [4 + value for value in SPACE_MARK.encode()]
        parts = [self._processor.encode(part) for part in line.split(SPACE_MARK)]
        return [token for part in parts for token in mark + part][len(mark) :]


def train_tokenizer(sentences: list[str], size: int) -> SentencePieceTokenizer:
    """A vocabulary of `size` pieces, or of fewer if the text has no more to give."""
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
    return SentencePieceTokenizer(model.getvalue())


def with_pieces(model: bytes, pieces: Sequence[str], are_tags: bool = False) -> bytes:
    """A sentencepiece model that also has `pieces`, after its last id."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    new = [piece for piece in pieces if processor.is_unknown(processor.piece_to_id(piece))]
    # ModelProto.pieces is field 1. In it, field 1 is the text and field 3 the type.
    kind = b"\x18\x03" if are_tags else b"\x18\x04"  # A control or a user-defined symbol.
    return model + b"".join(_field(1, _field(1, piece.encode()) + kind) for piece in new)


def with_unmatchable(model: bytes, pieces: Iterable[str]) -> bytes:
    """A model that finds none of `pieces` in any text. All others keep their ids."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    for piece in pieces:
        row, name = processor.piece_to_id(piece), piece.encode()
        if not (processor.is_unknown(row) or processor.is_control(row)):
            # A space is never matched, as text has marks for them. The name keeps its length.
            model = model.replace(_field(1, name), _field(1, piece[:-1].encode().ljust(len(name))))
    return model


def with_leading_space(model: bytes) -> bytes:
    """A model that adds by itself the space that `SentencePieceTokenizer.encode` adds."""
    # ModelProto.normalizer_spec is field 3. In it, field 3 is add_dummy_prefix.
    return model + _field(3, b"\x18\x01")


def _field(number: int, content: bytes) -> bytes:
    """One protobuf field. Appended to a message it merges in, so we need no protobuf library."""
    head, size = [number << 3 | 2], len(content)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + content


def _rare_characters(sentences: list[str], keep: int) -> list[int]:
    """The code points that occur, less the `keep` most frequent."""
    counts = np.zeros(0x110000, np.int64)
    for start in range(0, len(sentences), 20_000):
        text = "".join(sentences[start : start + 20_000]).encode("utf-32-le")
        found = np.bincount(np.frombuffer(text, "<u4"))
        counts[: len(found)] += found
    present = np.flatnonzero(counts)
    return present[np.argsort(-counts[present], kind="stable")][keep:].tolist()


def _cores() -> int:
    # A SLURM job owns only some of its node's cores.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
