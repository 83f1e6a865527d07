"""From the tokenizer files of a Hugging Face model to its two tokenizers and its framing."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sentencepiece

from mtgraph.errors import UserError, require
from mtgraph.families import FAMILIES
from mtgraph.families.family import Slot, TokenizerSpec
from mtgraph.tokenizers.huggingface import (
    ImportedTokenizer,
    JsonTokenizer,
    MappedSentencePiece,
    unused_piece,
)
from mtgraph.tokenizers.prompted import PromptedTokenizer
from mtgraph.tokenizers.protocol import SPACE_MARK, Framing
from mtgraph.tokenizers.sentencepiece import with_pieces
from mtgraph.tokenizers.tagging import english_name, find_tag, language_tags
from mtgraph.tokenizers.templates import INSTRUCTION, PLAIN, Template, chat_template, plain_template

JSON, SETTINGS, VOCAB = "tokenizer.json", "tokenizer_config.json", "vocab.json"
CHAT, CHAT_JSON, PIECES = "chat_template.jinja", "chat_template.json", "tokenizer.model"
TOKENIZER_FILES = (
    *(JSON, SETTINGS, "special_tokens_map.json", "added_tokens.json", CHAT, CHAT_JSON),
    *(VOCAB, "target_vocab.json", "merges.txt"),
    *("spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm", PIECES),
)
CORPUS_TAG = "<tag:{}>"


@dataclass(frozen=True, eq=False)
class PretrainedVocabulary:
    """A Hugging Face model's tokenizer files, with what its config says about their ids.

    family: its `model_type`. sizes: the rows that its source and target tables came with.
    forced: the id that BART is made to write first. banned: ids that it never writes.
    added: the user's tokens, whose rows come after those.
    prompt: a decoder-only model's, if it is not the default. ends: its other end tokens.
    """

    files: dict[str, bytes]
    family: str
    sizes: Sequence[int]
    start: int
    end: int
    forced: int | None
    banned: Sequence[int]
    added: Sequence[str] = ()
    prompt: str | None = None
    ends: Sequence[int] = ()

    def __post_init__(self) -> None:
        if self.prompt is not None and not self.is_prompted:
            title = FAMILIES[self.family].title
            raise UserError(f"A prompt is for decoder-only models, not for {title}. Leave it out.")

    @property
    def is_prompted(self) -> bool:
        return FAMILIES[self.family].is_decoder_only

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self._json("special_tokens_map.json") | self._json(SETTINGS)

    @cached_property
    def spec(self) -> TokenizerSpec:
        return FAMILIES[self.family].tokenizer(self.files, self.settings, self.sizes[0])

    @cached_property
    def tokenizers(self) -> tuple[ImportedTokenizer, ImportedTokenizer]:
        """Of the source and of the target. Most models have one for both."""
        if self.is_prompted:
            has_only_pieces = JSON not in self.files and PIECES in self.files
            content = self._piece_json() if has_only_pieces else self._file(JSON)
            size = self.sizes[0]
            whole = PromptedTokenizer(content, size, self._specials, self.banned, self._controls)
            whole = whole.with_tokens(self.added) if self.added else whole
            return whole.sides(self.template("de", "en"))
        sides = [self._from_json()] if self.spec.uses_json else self._from_sentencepiece()
        sides = [side.with_tokens(self.added) if self.added else side for side in sides]
        for piece in self.spec.refusals.keys() & sides[0].ids.keys():
            raise UserError(self.spec.refusals[piece])
        return sides[0], sides[-1]

    @cached_property
    def tags(self) -> dict[str, str]:
        return language_tags(self.spec.tag_pattern, self.tokenizers[0].table)

    def sentencepiece_models(self) -> list[bytes]:
        """Of the source and of the target. Empty if none would cut text as we do."""
        source = self.tokenizers[0]
        is_bpe = isinstance(source, JsonTokenizer) and not source.is_unigram
        if self._has_words_only_in_json or (is_bpe and any(len(t) > 1 for t in self.added)):
            return []
        names = [name for name in self.spec.models if name in self.files]
        models = [with_pieces(self.files[name], self.added) for name in names]
        return [models[0], models[-1]] if models else []

    def task(self, source_lang: str, target_lang: str) -> str:
        if self.is_prompted:
            template = self.template(source_lang, target_lang)
            return f"{template.first}{{source}}{template.cue}"
        task = self.spec.task
        return task and task.format(
            source=english_name(source_lang), target=english_name(target_lang)
        )

    def template(self, source_lang: str, target_lang: str) -> Template:
        """The text of a decoder-only model's prompt."""
        names = english_name(source_lang), english_name(target_lang)
        if self.prompt is None and self._chat:
            return chat_template(self._chat, self._named_tokens, *names)
        return plain_template(PLAIN if self.prompt is None else self.prompt, *names)

    def framing(self, source_lang: str, target_lang: str) -> Framing:
        source, spec = self.tokenizers[0], self.spec
        if isinstance(source, PromptedTokenizer):
            ends = [*self.ends, source.ids.get(self._named_tokens.get("eos_token", ""), self.end)]
            return source.framing(self.template(source_lang, target_lang), self.end, ends)
        given = {Slot.START: self.start, Slot.END: self.end, Slot.FORCED: self.forced}

        def ids(slot: Slot | str) -> list[int]:
            if isinstance(slot, str):
                return [source.ids[slot]]
            if slot in given:
                return [row for row in [given[slot]] if row is not None]
            if slot is Slot.TASK:
                return source.encode([self.task(source_lang, target_lang)])[0]
            language = source_lang if slot is Slot.SOURCE_TAG else target_lang
            is_needed = self.tags or spec.tags_source  # A model of one target has no tags.
            return [source.ids[find_tag(language, self.tags)]] if is_needed else []

        prefix, suffix, forced = (
            tuple(row for slot in slots for row in ids(slot))
            for slots in (spec.source_prefix, spec.source_suffix, spec.target_prefix)
        )
        return Framing(prefix, suffix, ids(spec.start)[0], forced, self.end)

    def _from_json(self) -> ImportedTokenizer:
        has_only_merges = JSON not in self.files and "merges.txt" in self.files
        content = self._byte_level_json() if has_only_merges else self._file(JSON)
        return JsonTokenizer(content, self.sizes[0], self._specials, self.banned, self._controls)

    def _from_sentencepiece(self) -> list[ImportedTokenizer]:
        added = self._added_ids
        sides: list[ImportedTokenizer] = []
        for side, name in enumerate(self.spec.models):
            pieces = {row: piece for piece, row in (added | self._ids(side)).items()}
            table = [pieces.get(row) or unused_piece(row) for row in range(self.sizes[side])]
            specials, model = self._specials & {*table}, self._file(name)
            sides += [
                MappedSentencePiece(model, table, specials, added, self.banned, self._controls)
            ]
        return sides

    def _ids(self, side: int) -> dict[str, int]:
        """The ids that transformers gives to the pieces of a sentencepiece model."""
        spec = self.spec
        if spec.id_files:
            ids = json.loads(self._file(spec.id_files[side]))
        else:
            model = sentencepiece.SentencePieceProcessor(model_proto=self._file(spec.models[side]))
            pieces = model.id_to_piece(list(range(len(model))))
            pieces[:3] = spec.first_pieces or pieces[:3]
            ids = {piece: row for row, piece in enumerate(pieces)}
        for piece in spec.last_pieces:
            ids.setdefault(piece, len(ids))
        return ids

    @cached_property
    def _specials(self) -> set[str]:
        added = self.settings.get("added_tokens_decoder", {}).values()
        marked = [token["content"] for token in added if token.get("special")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            marked += [
                t if isinstance(t, str) else t["content"] for t in self.settings.get(key) or []
            ]
        if self.is_prompted:
            # Files leave some unmarked, such as <think>. HTML's tags, which Gemma has, are text.
            marked += self._named_tokens.values()
            for token in (t["content"] for t in self._json(JSON).get("added_tokens", [])):
                is_in_chat = re.fullmatch(r"<.+>|\[.+\]", token) and token in self._chat
                marked += [token] * bool(is_in_chat or re.fullmatch(r"<\|.+\|>", token))
        return {*self.spec.specials, *self.spec.last_pieces, *marked}

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        named = {key: token for key, token in self.settings.items() if key.endswith("_token")}
        named = {key: t.get("content") if isinstance(t, dict) else t for key, t in named.items()}
        return {key: token for key, token in named.items() if isinstance(token, str)}

    @cached_property
    def _chat(self) -> str:
        """Its chat template, if it has one."""
        if CHAT in self.files:
            return self.files[CHAT].decode()
        chat = (self._json(CHAT_JSON) | self.settings).get("chat_template") or ""
        if isinstance(chat, list):
            return {each["name"]: each["template"] for each in chat}.get("default", "")
        return chat

    @property
    def _controls(self) -> str:
        patterns = self.spec.tag_pattern, self.spec.sentinel_pattern, CORPUS_TAG.format(".+")
        return "|".join(filter(None, patterns))

    @cached_property
    def _has_words_only_in_json(self) -> bool:
        """As after `add_tokens` in transformers, which leaves the sentencepiece file as it was."""
        added = self._json(JSON).get("added_tokens", [])
        return any(not (token["special"] or token["content"] in self._specials) for token in added)

    def _byte_level_json(self) -> bytes:
        """The tokenizer.json that BART's vocab.json and merges.txt stand for."""
        library = require("tokenizers", "pretrained")
        lines = self._file("merges.txt").decode().splitlines()
        merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
        tokenizer = library.Tokenizer(library.models.BPE(json.loads(self._file(VOCAB)), merges))
        adds_space = bool(self.settings.get("add_prefix_space"))
        tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
        tokenizer.decoder = library.decoders.ByteLevel()
        tokenizer.add_special_tokens(list(self.spec.specials))
        return tokenizer.to_str().encode()

    def _piece_json(self) -> bytes:
        """The tokenizer.json that Llama's tokenizer.model stands for."""
        library = require("tokenizers", "pretrained")
        model = sentencepiece.SentencePieceProcessor(model_proto=self.files[PIECES])
        ids = {model.id_to_piece(row): row for row in range(len(model))}
        ranked = sorted(ids, key=lambda piece: -model.get_score(ids[piece]))
        cuts = ((p[:n], p[n:]) for p in ranked for n in range(1, len(p)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        unknown, start = model.id_to_piece([model.unk_id(), model.bos_id()])
        tokenizer = library.Tokenizer(
            library.models.BPE(ids, merges, unk_token=unknown, byte_fallback=True)
        )
        scheme = "first" if model.normalize("a").startswith(SPACE_MARK) else "never"
        tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace(SPACE_MARK, scheme, False)
        steps = library.decoders
        tokenizer.decoder = steps.Sequence([steps.Replace(SPACE_MARK, " "), steps.ByteFallback()])
        if self.settings.get("add_bos_token", True):
            tokenizer.post_processor = library.processors.TemplateProcessing(
                single=[start, "$A"], special_tokens=[(start, ids[start])]
            )
        added = sorted(self._added_ids, key=self._added_ids.__getitem__)
        tokenizer.add_tokens([library.AddedToken(piece, normalized=False) for piece in added])
        tokenizer.add_special_tokens([unknown, *(p for p in ids if model.is_control(ids[p]))])
        is_placed = all(tokenizer.token_to_id(p) == row for p, row in self._added_ids.items())
        probe = INSTRUCTION.replace("\n", " ")
        if not is_placed or tokenizer.encode(probe, add_special_tokens=False).ids != model.encode(
            probe
        ):
            return self._file(JSON)  # It is of another kind, so this asks for the file.
        return tokenizer.to_str().encode()

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        listed = self.settings.get("added_tokens_decoder", {})
        return self._json("added_tokens.json") | {t["content"]: int(i) for i, t in listed.items()}

    def _file(self, name: str) -> bytes:
        if name not in self.files:
            raise UserError(
                f"The model's tokenizer lacks {name}. Save it beside the weights, with "
                "tokenizer.save_pretrained(FOLDER)."
            )
        return self.files[name]

    def _json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, b"{}"))
