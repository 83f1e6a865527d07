"""The tokenizers of Hugging Face models, read from their own files and with their own ids."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import sentencepiece

from mtgraph.errors import require
from mtgraph.tokenizers.protocol import SPACE_MARK, spelt_by, without_spaces
from mtgraph.tokenizers.sentencepiece import with_pieces, with_unmatchable

if TYPE_CHECKING:
    from typing_extensions import Self


def unused_piece(row: int) -> str:
    """A name for a row of the table that has no token. No text matches it, as it has a space."""
    return f"<unused {row}>"


class ImportedTokenizer:
    """A `Tokenizer` of a pretrained model. It may normalise text, and have an unknown token.

    table: the piece of each id. specials: the pieces that are no text, and are never written.
    controls: the pattern of tags. Text never becomes one of those or a special, even if it spells
    one: "</s>" in a line is four characters.
    """

    def __init__(
        self, table: list[str], specials: Collection[str], banned: Sequence[int], controls: str
    ) -> None:
        self.table, self.specials = table, frozenset(specials)
        self._banned, self._controls = banned, controls
        self.ids = {piece: row for row, piece in enumerate(table)}
        self.unknown = self.ids.get("<unk>", -1)  # A byte-level vocabulary needs none.
        self._silent = {row for row, piece in enumerate(table) if piece == unused_piece(row)} | {
            self.ids[piece] for piece in self.specials if piece in self.ids
        }

    def __len__(self) -> int:
        return len(self.table)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        raise NotImplementedError

    def offsets(self, line: str, ids: Sequence[int]) -> np.ndarray:
        raise NotImplementedError

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        return [self._text([int(i) for i in ids if i not in self._silent]) for ids in sentences]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.table[token] for token in ids]

    def knows(self, character: str) -> bool:
        return not self.loses(character)

    def loses(self, character: str) -> bool:
        """Whether it becomes the unknown token. One that is spelt in bytes is not lost."""
        return self.unknown in self.encode([character])[0]

    def normalize(self, text: str) -> str:
        raise NotImplementedError

    def with_tokens(self, tokens: Sequence[str]) -> "ImportedTokenizer":
        """A tokenizer in whose table those of `tokens` that are new follow the last row."""
        raise NotImplementedError

    @cached_property
    def forbidden(self) -> list[int]:
        """Only line breaks and what the model itself bans, so that it translates as it did."""
        # A line break is a piece of its own, a byte, or a letter of the byte-level alphabet.
        suspects = (row for row, p in enumerate(self.table) if re.search("[\n\rĊč]|<0x0[AD]>", p))
        breaks = [row for row in suspects if re.search("[\n\r]", self._between_words(row))]
        return sorted({*breaks, *self._banned})

    def _between_words(self, row: int) -> str:
        word = self.encode(["a"])[0]
        return self._text([*word, row, *word])

    def _text(self, ids: list[int]) -> str:
        raise NotImplementedError


class JsonTokenizer(ImportedTokenizer):
    """An imported tokenizer that the `tokenizers` library runs, from a tokenizer.json."""

    def __init__(
        self,
        content: bytes,
        size: int,
        specials: Collection[str],
        banned: Sequence[int],
        controls: str = "",
    ) -> None:
        self._content, parts = content, json.loads(content)
        specials = {*specials, *(t["content"] for t in parts["added_tokens"] if t["special"])}
        names = _hide_controls(parts, specials, controls)
        self.controls = {*names.values()}
        self._backend = _backend(json.dumps(parts))
        self._backend.encode_special_tokens = True  # That is, as any other text.
        self.is_unigram = type(self._backend.model).__name__ == "Unigram"
        self.is_byte_level = '"ByteLevel"' in json.dumps(parts["decoder"])
        table = [self._backend.id_to_token(row) or unused_piece(row) for row in range(size)]
        super().__init__([names.get(piece, piece) for piece in table], specials, banned, controls)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        # Some files would make a token of an outer space, which neither their training nor
        # transformers does.
        texts = [line.strip() for line in lines] if self.is_unigram else list(lines)
        encodings, size = self._backend.encode_batch(texts, add_special_tokens=False), len(self)
        return [[i if i < size else self.unknown for i in each.ids] for each in encodings]

    def offsets(self, line: str, ids: Sequence[int]) -> np.ndarray:
        text = line.strip() if self.is_unigram else line
        found = self._backend.encode(text, add_special_tokens=False).offsets
        return without_spaces(np.array(found, np.int64) + line.index(text), line)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        pieces = super().pieces(ids)
        return (
            [piece.replace("Ġ", SPACE_MARK) for piece in pieces] if self.is_byte_level else pieces
        )

    def knows(self, character: str) -> bool:
        if self.is_byte_level:
            return any(len(ids) == 1 for ids in self.encode([character, " " + character]))
        return super().knows(character)

    def normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def with_tokens(self, tokens: Sequence[str]) -> "Self":
        # They join the subword model itself where they can. An "added token" splits the text,
        # and Metaspace would then put a space after it.
        content = json.loads(_backend(self._content.decode()).to_str())
        new = [token for token in tokens if token not in self.ids]
        model, table = content["model"], self.table + new
        content["added_tokens"] = [t for t in content["added_tokens"] if t["id"] < len(self)]
        if self.is_unigram:
            model["vocab"] += [[piece, 0.0] for piece in table[len(model["vocab"]) :]]
        else:
            ids = model["vocab"] = {piece: row for row, piece in enumerate(table)}
            flags = dict.fromkeys(
                ["single_word", "lstrip", "rstrip", "normalized", "special"], False
            )
            # BPE reaches a longer piece only by merges.
            if whole := [token for token in new if len(token) > 1 or self.is_byte_level]:
                content["added_tokens"] += [{"id": ids[t], "content": t, **flags} for t in whole]
                _mark_only_real_spaces(content["pre_tokenizer"] or {})
        grown = json.dumps(content).encode()
        return type(self)(grown, len(table), self.specials, self._banned, self._controls)

    def framed_json(self, prefix: Sequence[int], suffix: Sequence[int]) -> bytes:
        """A tokenizer.json that itself puts these ids around a text."""
        library = require("tokenizers", "pretrained")
        framed = _backend(self._content.decode())
        framed.post_processor = library.processors.TemplateProcessing(
            single=[*self.pieces(prefix), "$A", *self.pieces(suffix)],
            special_tokens=[(self.table[row], row) for row in {*prefix, *suffix}],
        )
        return framed.to_str().encode()

    def _text(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


class MappedSentencePiece(ImportedTokenizer):
    """An imported tokenizer that cuts text by sentencepiece, and has a table of ids of its own.

    whole: the tokens that are taken out of the text first, as transformers' added tokens are.
    """

    def __init__(
        self,
        model: bytes,
        table: list[str],
        specials: Collection[str],
        whole: Collection[str],
        banned: Sequence[int],
        controls: str = "",
    ) -> None:
        super().__init__(table, specials, banned, controls)
        hidden = _controls_among(table, specials, controls)
        self.model, self._whole = model, {*whole} - hidden
        self._processor = sentencepiece.SentencePieceProcessor(
            model_proto=with_unmatchable(model, hidden)
        )
        self._text_ids = {piece: row for piece, row in self.ids.items() if piece not in hidden}
        longest_first = sorted(self._whole, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        ids = self._text_ids
        return [[ids.get(piece, self.unknown) for piece in self._cut(line)] for line in lines]

    def offsets(self, line: str, ids: Sequence[int]) -> np.ndarray:
        found, start = [], 0
        for index, part in enumerate(self._pattern.split(line)):
            found.append(start + (np.array([[0, len(part)]]) if index % 2 else self._offsets(part)))
            start += len(part)
        return without_spaces(np.concatenate(found), line)

    def normalize(self, text: str) -> str:
        return self._processor.normalize(text).replace(SPACE_MARK, " ").strip()

    def with_tokens(self, tokens: Sequence[str]) -> "MappedSentencePiece":
        table = self.table + [token for token in tokens if token not in self.ids]
        model = with_pieces(self.model, tokens)
        return MappedSentencePiece(
            model, table, self.specials, self._whole, self._banned, self._controls
        )

    def _offsets(self, text: str) -> np.ndarray:
        # The library's own offsets have another interface in each release. Its pieces spell the
        # normalised text, unknown ones included.
        normal, origins = self._processor.normalize(text, with_offsets=True)
        pieces, ids = self._processor.encode(text, out_type=str), self._processor.encode(text)
        lengths = [
            1 if self._processor.is_byte(token) else len(piece.encode())
            for piece, token in zip(pieces, ids, strict=True)
        ]
        return np.array(origins, np.int64)[spelt_by(lengths, normal)]

    def _cut(self, line: str) -> list[str]:
        pieces: list[str] = []
        for index, part in enumerate(self._pattern.split(line)):
            pieces += [part] if index % 2 else self._processor.encode(part, out_type=str)
        return pieces

    def _text(self, ids: list[int]) -> str:
        # Marian's table holds the pieces of two models, and a foreign piece keeps its mark.
        return self._processor.decode_pieces(self.pieces(ids)).replace(SPACE_MARK, " ").strip()


def _backend(content: str) -> Any:
    backend = require("tokenizers", "pretrained").Tokenizer.from_str(content)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _controls_among(pieces: Iterable[str], specials: Collection[str], controls: str) -> set[str]:
    return {*specials, *filter(re.compile(controls).fullmatch, pieces)}


def _hide_controls(
    parts: dict[str, Any], specials: Collection[str], controls: str
) -> dict[str, str]:
    """Rename them in the parts of a tokenizer.json. Returns the true name for each new one.

    The subword model would else find them in text. It never sees a space, which each now ends in.
    """
    model, added = parts["model"], parts["added_tokens"]
    is_bpe = isinstance(model["vocab"], dict)
    rows = list(model["vocab"].items() if is_bpe else model["vocab"])
    pieces = [*(piece for piece, _ in rows), *(token["content"] for token in added)]
    hidden = {piece: piece + " " for piece in _controls_among(pieces, specials, controls)}
    for token in added:
        if token["content"] in hidden:
            token |= {"content": hidden[token["content"]], "special": True, "normalized": False}
    model["vocab"] = [(hidden.get(piece, piece), value) for piece, value in rows]
    if is_bpe:
        model["vocab"] = dict(model["vocab"])
        model["unk_token"] = hidden.get(model.get("unk_token"), model.get("unk_token"))
        merges = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [(a, b) for a, b in merges if hidden.keys().isdisjoint((a, b, a + b))]
    return {name: piece for piece, name in hidden.items()}


def _mark_only_real_spaces(pre_tokenizer: dict[str, Any]) -> None:
    for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        if step.get("type") == "Metaspace":
            step["prepend_scheme"] = "first"
