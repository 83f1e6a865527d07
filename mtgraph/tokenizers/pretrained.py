"""From the tokenizer files of a Hugging Face model to its two tokenizers and its framing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sentencepiece

from mtgraph.errors import UserError, require
from mtgraph.tokenizers.huggingface import (
    ImportedTokenizer,
    JsonTokenizer,
    MappedSentencePiece,
    unused_piece,
)
from mtgraph.tokenizers.protocol import Framing
from mtgraph.tokenizers.sentencepiece import with_pieces
from mtgraph.tokenizers.tagging import (
    M2M100_LANGUAGES,
    MBART_TAGS,
    find_tag,
    language_tags,
    t5_task,
)

JSON, SETTINGS = "tokenizer.json", "tokenizer_config.json"
VOCAB, TARGET_VOCAB = "vocab.json", "target_vocab.json"
JOINT_MODELS = ("spiece.model", "sentencepiece.bpe.model")
MARIAN_MODELS = ("source.spm", "target.spm")
TOKENIZER_FILES = (
    *(JSON, SETTINGS, "special_tokens_map.json", "added_tokens.json"),
    *(VOCAB, TARGET_VOCAB, "merges.txt", *JOINT_MODELS, *MARIAN_MODELS),
)
MBART50_SIZE = 250_054
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


@dataclass(frozen=True, eq=False)
class PretrainedVocabulary:
    """A Hugging Face model's tokenizer files, with what its config says about their ids.

    family: its `model_type`. sizes: the rows that its source and target tables came with.
    forced: the id that BART is made to write first. banned: ids that it never writes.
    added: the user's tokens, whose rows come after those.
    """

    files: dict[str, bytes]
    family: str
    sizes: Sequence[int]
    start: int
    end: int
    forced: int | None
    banned: Sequence[int]
    added: Sequence[str] = ()

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self._json("special_tokens_map.json") | self._json(SETTINGS)

    @cached_property
    def tagging(self) -> str:
        if self.family == "m2m_100":
            return "m2m100" if VOCAB in self.files else "nllb"
        if self.family == "mbart":
            name = (self.settings.get("tokenizer_class") or "").removesuffix("Fast")
            if name in ("MBartTokenizer", "MBart50Tokenizer"):
                return "mbart50" if "50" in name else "mbart25"
            listed = b"".join(text for file, text in self.files.items() if file.endswith(".json"))
            is_50 = MBART_TAGS[-1].encode() in listed or self.sizes[0] == MBART50_SIZE
            return "mbart50" if is_50 else "mbart25"
        return self.family.replace("mt5", "t5")

    @cached_property
    def tokenizers(self) -> tuple[ImportedTokenizer, ImportedTokenizer]:
        """Of the source and of the target. Only Marian's are two."""
        source, target = self._as_published()
        if not self.added:
            return source, target
        grown = source.with_tokens(self.added)
        return grown, grown if target is source else target.with_tokens(self.added)

    @cached_property
    def tags(self) -> dict[str, str]:
        return language_tags(self.tagging, self.tokenizers[0].table)

    def _as_published(self) -> tuple[ImportedTokenizer, ImportedTokenizer]:
        if self.tagging == "marian":
            own = TARGET_VOCAB if self.settings.get("separate_vocabs") else VOCAB
            return (
                self._mapped(MARIAN_MODELS[0], json.loads(self._file(VOCAB)), self.sizes[0]),
                self._mapped(MARIAN_MODELS[1], json.loads(self._file(own)), self.sizes[1]),
            )
        name = JOINT_MODELS[self.tagging != "t5"]
        tokenizer: ImportedTokenizer
        is_older = self.tagging in ("t5", "mbart25", "mbart50") and JSON not in self.files
        if self.tagging == "m2m100" or is_older:
            tokenizer = self._mapped(name, self._ids(name), self.sizes[0])
        else:
            content = self._byte_level_json() if self._has_only_merges else self._file(JSON)
            tokenizer = JsonTokenizer(content, self.sizes[0], self._specials, self.banned)
        return tokenizer, tokenizer

    def sentencepiece_models(self) -> list[bytes]:
        """Of the source and of the target. Empty if none would cut text as we do."""
        if self.tagging == "nllb" and any(len(token) > 1 for token in self.added):
            return []
        if self._has_words_only_in_json:
            return []
        names = MARIAN_MODELS if self.tagging == "marian" else JOINT_MODELS
        models = [with_pieces(self.files[name], self.added) for name in names if name in self.files]
        return [models[0], models[-1]] if models else []

    def framing(self, source_lang: str, target_lang: str) -> Framing:
        source, tags = self.tokenizers[0], self.tags
        plain = Framing((), (self.end,), self.start, (), self.end)

        def tag(language: str) -> tuple[int]:
            return (source.ids[find_tag(language, tags)],)

        if self.tagging == "t5" and "<2en>" in source.ids:
            raise UserError(
                "This T5 takes its language from a tag such as <2en>, as MADLAD-400 does, and "
                "mtgraph can only give it a task in words. Use another model."
            )
        if self.tagging == "t5":
            task = source.encode([t5_task(source_lang, target_lang)])[0]
            return replace(plain, source_prefix=tuple(task))
        if self.tagging == "bart":
            forced = () if self.forced is None else (self.forced,)
            return replace(plain, source_prefix=(source.ids["<s>"],), target_prefix=forced)
        if self.tagging == "marian":
            return replace(plain, source_prefix=tag(target_lang)) if tags else plain
        if self.tagging == "mbart25" or self.settings.get("legacy_behaviour"):
            plain = replace(plain, source_suffix=(self.end, *tag(source_lang)))
        else:
            plain = replace(plain, source_prefix=tag(source_lang))
        if self.tagging == "mbart25":
            return replace(plain, start=tag(target_lang)[0])
        return replace(plain, start=self.end, target_prefix=tag(target_lang))

    def _mapped(self, name: str, ids: dict[str, int], size: int) -> MappedSentencePiece:
        listed = self.settings.get("added_tokens_decoder", {})
        added = self._json("added_tokens.json") | {t["content"]: int(i) for i, t in listed.items()}
        pieces = {row: piece for piece, row in (added | ids).items()}
        table = [pieces.get(row) or unused_piece(row) for row in range(size)]
        specials = self._specials & {*table}
        return MappedSentencePiece(self._file(name), table, specials, added, self.banned)

    def _ids(self, name: str) -> dict[str, int]:
        """The ids that transformers gives to the pieces of a joint sentencepiece model."""
        ids = self._json(VOCAB)
        if not ids:
            processor = sentencepiece.SentencePieceProcessor(model_proto=self._file(name))
            pieces = processor.id_to_piece(list(range(len(processor))))
            if self.tagging != "t5":
                pieces[:3] = SPECIALS[:4]  # fairseq's, in place of sentencepiece's own three
            ids = {piece: row for row, piece in enumerate(pieces)}
        for piece in self._appended:
            ids.setdefault(piece, len(ids))
        return ids

    @property
    def _appended(self) -> list[str]:
        """The special tokens that follow the last piece."""
        if self.tagging == "t5":
            return [f"<extra_id_{n}>" for n in range(self.settings.get("extra_ids", 100))][::-1]
        if self.tagging == "m2m100":
            languages = M2M100_LANGUAGES[self.settings.get("language_codes", "m2m100")]
            return [f"__{language}__" for language in languages.split()]
        tags = {"mbart25": MBART_TAGS[:25], "mbart50": MBART_TAGS}.get(self.tagging)
        return [*tags, "<mask>"] if tags else []

    @property
    def _listed_specials(self) -> list[str]:
        keys = "additional_special_tokens", "extra_special_tokens"
        listed = [token for key in keys for token in self.settings.get(key) or []]
        return [token if isinstance(token, str) else token["content"] for token in listed]

    @property
    def _specials(self) -> set[str]:
        added = self.settings.get("added_tokens_decoder", {}).values()
        marked = [token["content"] for token in added if token.get("special")]
        usual = ["<pad>", "</s>", "<unk>"] if self.tagging in ("t5", "marian") else SPECIALS
        return {*usual, *marked, *self._listed_specials, *self._appended}

    @cached_property
    def _has_words_only_in_json(self) -> bool:
        """As after `add_tokens` in transformers, which leaves the sentencepiece file as it was."""
        added = self._json(JSON).get("added_tokens", [])
        return any(not (token["special"] or token["content"] in self._specials) for token in added)

    @property
    def _has_only_merges(self) -> bool:
        return JSON not in self.files and "merges.txt" in self.files

    def _byte_level_json(self) -> bytes:
        """The tokenizer.json that BART's vocab.json and merges.txt stand for."""
        library = require("tokenizers", "pretrained")
        lines = self._file("merges.txt").decode().splitlines()
        merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
        tokenizer = library.Tokenizer(library.models.BPE(json.loads(self._file(VOCAB)), merges))
        adds_space = bool(self.settings.get("add_prefix_space"))
        tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
        tokenizer.decoder = library.decoders.ByteLevel()
        tokenizer.add_special_tokens(list(SPECIALS))
        return tokenizer.to_str().encode()

    def _file(self, name: str) -> bytes:
        if name not in self.files:
            raise UserError(
                f"The model's tokenizer lacks {name}. Save it beside the weights, with "
                "tokenizer.save_pretrained(FOLDER)."
            )
        return self.files[name]

    def _json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, b"{}"))
