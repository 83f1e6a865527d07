"""A model's two tokenizers, and how they are stored."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

from mtgraph import storage
from mtgraph.errors import UserError
from mtgraph.tokenizers.huggingface import ImportedTokenizer
from mtgraph.tokenizers.pretrained import CORPUS_TAG, TOKENIZER_FILES, PretrainedVocabulary
from mtgraph.tokenizers.protocol import SPACE_MARK, Framing, Tokenizer
from mtgraph.tokenizers.sentencepiece import SentencePieceTokenizer, train_tokenizer, with_pieces
from mtgraph.tokenizers.tagging import find_tag, language_tags, warn_if_script_is_lost

FORMAT_VERSION = 2
DESCRIPTION = "subwords.json"
MAX_TOKEN_LENGTH = 100
OWN_TAG = r">>([\w-]+)<<"  # As Marian's, which its tokenizer in transformers knows.

# For each new id, the share that each old row has in its start. The mean of all has the rest.
NewRows = dict[int, dict[int, float]]


@dataclass(frozen=True)
class Subwords:
    """The tokenizers of a model's source and target, and the special ids around a sentence.

    Those of an imported model keep its files in `pretrained`. They are framed for `languages`,
    as are our own if they have language tags.
    """

    source: Tokenizer
    target: Tokenizer
    framing: Framing = field(default_factory=Framing)
    pretrained: PretrainedVocabulary | None = None
    languages: Sequence[str] = ()

    @staticmethod
    def of_pretrained(vocabulary: PretrainedVocabulary, *languages: str) -> "Subwords":
        framing = vocabulary.framing(*languages)
        return Subwords(*vocabulary.tokenizers, framing, vocabulary, languages)

    @property
    def joint(self) -> bool:
        """Whether an id stands for the same token on both sides."""
        if self.pretrained:
            return self.pretrained.tokenizers[0].table == self.pretrained.tokenizers[1].table
        return self.source is self.target

    @property
    def is_prompted(self) -> bool:
        """Whether they are a language model's, which is asked for a translation in words."""
        return bool(self.pretrained and self.pretrained.is_prompted)

    @property
    def can_ask_for_any_language(self) -> bool:
        prompt = self.pretrained.prompt if self.pretrained else None
        return self.is_prompted and (prompt is None or "{target_lang}" in prompt)

    @property
    def fingerprint(self) -> str:
        if self.pretrained:
            return _digest(self._description)
        return hashlib.sha256(b"".join(self.sentencepiece_models())).hexdigest()

    @property
    def task(self) -> str:
        """The words that the model reads before each source, if any. `framing` has their ids."""
        return self.pretrained.task(*self.languages) if self.pretrained else ""

    @property
    def language_tags(self) -> dict[str, str]:
        """The language of each tag that can ask for one."""
        if self.pretrained:
            return self.pretrained.tags
        return language_tags(OWN_TAG, self._own_tags)

    def warn_if_script_is_lost(self, target_lang: str) -> None:
        """As when zh-TW is asked of a pretrained model that has only one Chinese."""
        if self.pretrained and (tags := self.language_tags):
            warn_if_script_is_lost(target_lang, tags[find_tag(target_lang, tags)])
        elif self.task:
            warn_if_script_is_lost(target_lang)

    def sentencepiece_models(self) -> list[bytes]:
        """Of the source and of the target. Empty for an imported model that has none."""
        if self.pretrained:
            return self.pretrained.sentencepiece_models()
        return [cast(SentencePieceTokenizer, side).model for side in (self.source, self.target)]

    def for_languages(self, source_lang: str, target_lang: str) -> "Subwords":
        """The same tokenizers, with the task prefix or the tags of another language pair."""
        if self.pretrained:
            return Subwords.of_pretrained(self.pretrained, source_lang, target_lang)
        if not (tags := self.language_tags):
            return self
        framing = Framing(source_prefix=(self._own_tags[find_tag(target_lang, tags)],))
        return replace(self, framing=framing, languages=(source_lang, target_lang))

    def tagged_framing(self, corpus_tag: str | None) -> Framing:
        """For a training corpus, whose tag comes just before the source's text."""
        if corpus_tag is None:
            return self.framing
        ids = self.pretrained.tokenizers[0].ids if self.pretrained else self._own_tags
        prefix = (*self.framing.source_prefix, ids[CORPUS_TAG.format(corpus_tag)])
        return replace(self.framing, source_prefix=prefix)

    def with_tags(
        self, target_langs: Sequence[str], corpus_tags: Sequence[str]
    ) -> tuple["Subwords", list[NewRows]]:
        """As `with_tokens`. An imported model has its own way to name the languages."""
        names = {CORPUS_TAG.format(tag): tag for tag in corpus_tags}
        if self.pretrained:
            return self.with_tokens(list(names)) if names else (self, [{}, {}])
        if len(set(target_langs)) > 1 or self.language_tags:
            names = {f">>{lang}<<": lang for lang in target_langs} | names
        model = with_pieces(self.sentencepiece_models()[0], list(names), are_tags=True)
        source = SentencePieceTokenizer(model) if names else self.source
        added = range(len(self.source), len(source))
        spellings = self.source.encode([names[tag] for tag in source.pieces(added)])
        rows = {row: _shares(ids, 0.5) for row, ids in zip(added, spellings, strict=True)}
        grown = replace(self, source=source, target=source if self.joint else self.target)
        return grown, [rows, rows if self.joint else {}]

    def with_tokens(self, tokens: Sequence[str]) -> tuple["Subwords", list[NewRows]]:
        """Subwords that also have `tokens`, and the new rows of the source and of the target."""
        tokens = list(dict.fromkeys(tokens))
        for token in tokens:
            check_token(token, self.source)
        if self.pretrained:
            added = list(dict.fromkeys([*self.pretrained.added, *tokens]))
            grown = Subwords.of_pretrained(replace(self.pretrained, added=added), *self.languages)
        else:
            models = [with_pieces(model, tokens) for model in self.sentencepiece_models()]
            sides = [SentencePieceTokenizer(model) for model in models[: 1 if self.joint else 2]]
            grown = replace(self, source=sides[0], target=sides[-1])
        return grown, [_new_rows(self.source, grown.source), _new_rows(self.target, grown.target)]

    def save(self, folder: Path) -> None:
        if self.pretrained:
            files, content = self.pretrained.files, self._description
        else:
            files = dict(zip(_names(self.joint), self.sentencepiece_models(), strict=False))
            content = {"joint": self.joint}
            content |= {"languages": self.languages} if self.languages else {}
        for name, data in files.items():
            with storage.atomic_file(folder / name) as partial:
                partial.write_bytes(data)
        content = content | {"fingerprint": self.fingerprint}
        storage.write_json(folder / DESCRIPTION, content, FORMAT_VERSION)

    @staticmethod
    def load(folder: Path) -> "Subwords":
        content = storage.read_json(folder / DESCRIPTION, FORMAT_VERSION)
        if content.pop("format_version") == FORMAT_VERSION and "joint" not in content:
            return _load_pretrained(folder, content)
        paths = [folder / name for name in _names(bool(content.get("joint")))]
        models = list(map(_read, paths))
        if hashlib.sha256(models[0] + models[-1]).hexdigest() != content.get("fingerprint"):
            raise _damaged(*paths)
        tokenizers = [SentencePieceTokenizer(model) for model in models]
        subwords, languages = Subwords(tokenizers[0], tokenizers[-1]), content.get("languages")
        return subwords.for_languages(*languages) if languages else subwords

    @property
    def _own_tags(self) -> dict[str, int]:
        return cast(SentencePieceTokenizer, self.source).tags

    @property
    def _description(self) -> dict[str, Any]:
        assert self.pretrained
        values = {key.name: getattr(self.pretrained, key.name) for key in fields(self.pretrained)}
        if not self.pretrained.is_prompted:
            del values["prompt"], values["ends"]
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in values["files"].items()}
        return {"languages": self.languages, **values, "files": digests}


def train_subwords(source: list[str], target: list[str], size: int, joint: bool) -> Subwords:
    if joint:
        tokenizer = train_tokenizer(source + target, size)
        return Subwords(tokenizer, tokenizer)
    return Subwords(train_tokenizer(source, size), train_tokenizer(target, size))


def _load_pretrained(folder: Path, content: dict[str, Any]) -> Subwords:
    if content.pop("fingerprint", None) != _digest(content):
        raise _damaged(folder / DESCRIPTION)
    digests, languages = content.pop("files"), content.pop("languages")
    files = {name: _read(folder / name) for name in TOKENIZER_FILES if name in digests}
    for name, data in files.items():
        if hashlib.sha256(data).hexdigest() != digests[name]:
            raise _damaged(folder / name)
    return Subwords.of_pretrained(PretrainedVocabulary(files, **content), *languages)


def check_token(token: str, tokenizer: Tokenizer) -> None:
    if token.split() != [token] or SPACE_MARK in token or "\0" in token:
        raise UserError(f"{token!r} cannot be a token. Write one word, without spaces.")
    if len(token) > MAX_TOKEN_LENGTH:
        raise UserError(
            f"{token[:20]!r}... is too long for a token. The limit is {MAX_TOKEN_LENGTH}."
        )
    if (normal := tokenizer.normalize(token)) != token:
        raise UserError(f"{token!r} cannot be a token, since the model reads it as {normal!r}.")


def _new_rows(old: Tokenizer, new: Tokenizer) -> NewRows:
    rows, shares = range(len(old), len(new)), {}
    for rank, (row, token) in enumerate(zip(rows, new.pieces(rows), strict=True)):
        ids = new.encode([token])[0]
        is_tag = token.startswith(CORPUS_TAG.partition("{")[0])  # No text becomes one.
        if not is_tag and (row not in ids or new.decode([ids]) != [token]):
            raise UserError(f"This tokenizer cannot keep {token!r} as one token. Leave it out.")
        # An unknown letter is nearest to the same letter without its accent.
        bare = "".join(c if old.knows(c) else unicodedata.normalize("NFD", c)[0] for c in token)
        spelling = old.encode([bare])[0]
        if isinstance(old, ImportedTokenizer) and len(token) == 1 and old.loses(token):
            # The model has learnt to read and to write <unk> in this character's place. Later ones
            # start farther off, or thousands together would multiply the probability of <unk>.
            shares[row] = _shares([old.unknown] * 4 * len(spelling) + spelling, 100 / (100 + rank))
        else:
            shares[row] = _shares(spelling, 0.5)
    return shares


def _shares(ids: Sequence[int], total: float) -> dict[int, float]:
    return {row: total * count / len(ids) for row, count in Counter(ids).items()}


def _names(joint: bool) -> list[str]:
    return ["joint.spm"] if joint else ["source.spm", "target.spm"]


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _damaged(*paths: Path) -> storage.DamagedError:
    names = " or ".join(map(str, paths))
    return storage.DamagedError(f"{names} is missing or damaged. Restore it from a copy.")
