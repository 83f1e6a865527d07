"""Where a corpus comes from, and how it becomes token ids."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from mtgraph.config.checks import Checks
from mtgraph.config.directions import FORM, Direction, parse_direction, parse_directions
from mtgraph.errors import UserError, suggest

SPLITS = ("train", "dev", "test")
DOCUMENT_MODES = ("auto", "blank", "none")
LIMITS = {
    "vocab_size": 10**6,
    # A huge value of these means "all of it", and costs nothing.
    **dict.fromkeys(["max_length", "context", "vocab_sample", "dev_size", "dev_every"], 10**15),
}
MAX_WEIGHT = 10**12
_ENTRY_OPTIONS = (
    "name",
    "pairs",
    "weight",
    "tag",
    "ids",
    "starts",
    "columns",
    "documents",
    "document_marker",
    "translator",
    "annotations",
)
_COLUMNS = (
    "Give [SOURCE,TARGET] or [SOURCE,TARGET,DOCUMENT], by name or by number from 1. TARGET may be "
    "a list of references."
)


@dataclass
class DatasetConfig:
    """The corpus: its files, how they are read, its vocabulary and its windows."""

    name: str = "custom"  # The corpus's name. `dataset=NAME` sets it.
    # A folder, an archive or a file. A named corpus is then not downloaded.
    path: str | None = None
    # Any BCP 47, ISO 639 or FLORES code. `de`, `deu` and `deu_Latn` are the same, and `de` also
    # finds `de-AT`.
    source_lang: str = "en"
    # The same. Where a file has two regions or scripts, name one, as in `zh-CN`.
    target_lang: str = "de"
    languages: list[str] | None = None  # The languages that a named corpus has.
    # Several directions for one model, as in `[en-de,en-pt-BR]`, in place of the two languages.
    pairs: list[str] = field(default_factory=list)
    # Without weights, a direction's share goes by its pairs to the power 1 / temperature.
    temperature: float = 5.0

    # A file name, a mapping of names and reading options, or a list of these. null finds the files
    # by their usual names.
    train: Any = None
    dev: Any = None  # The same. With none, a dev set is split off the training data.
    # The same. With none, the run has no test score. A list gets a score for each, and one for all.
    test: Any = None
    prefix: str = ""  # Goes before every file name.
    # `[SOURCE,TARGET]` or `[SOURCE,TARGET,DOCUMENT]`, by name or by number from 1. A list of
    # targets, as in `[1,[2,3]]`, gives several references.
    columns: list[Any] | None = None
    # `auto` follows the files' marks, `blank` takes blank lines, and `none` ignores all marks.
    documents: str = "auto"
    # With documents=auto, lines that are blank on both sides separate documents.
    blank_line_documents: bool = True
    # The line that starts a document. `<d>` is found without this key.
    document_marker: str | None = None
    # Whose references to read, in WMT's XML or among columns: a name, `"'A,C'"` or `all`. For the
    # XML, null is A, as in sacreBLEU.
    translator: str | None = None
    # The spaCy pipeline that parses the source, such as `en_core_web_sm`.
    parser: str | None = None
    # The most pairs in a dev set that is split off. It takes whole documents, and up to a tenth.
    dev_size: int = 2000
    dev_every: int | None = None  # Split off every n-th pair instead.
    # No dev or test pair is trained on, in either direction. Published recipes turn this off.
    exclude_held_out: bool = True

    # Addresses of the files, which are matched by name. One that ends in `/` serves any name.
    urls: list[str] = field(default_factory=list)
    # Each file's SHA-256 or MD5, as in `{test.tgz:HEX}`. null checks nothing.
    checksums: dict[str, str | None] | None = field(default_factory=dict)
    # An address from which each file is fetched by its name, in place of `urls`.
    mirror: str | None = None
    instructions: str | None = None  # Shown for a file that is missing and has no address.

    # Pieces of sentencepiece BPE, with 260 bytes and special tokens. A small corpus gets fewer.
    vocab_size: int = 8000
    joint_vocab: bool = True  # One vocabulary for both languages, or else one for each.
    vocab_sample: int = 500_000  # Pairs drawn to learn the vocabulary.
    # A run, checkpoint or model whose subwords are used, with any tags that this run needs.
    vocab_from: str | None = None
    max_length: int = 256  # The most pieces on either side of a training pair.
    max_ratio: float = 9.0  # The largest ratio of its sides' pieces.
    context: int = 0  # Source tokens in a document window. 0 is one sentence.
    # The share of a window that sentences of the one before may fill. At 1 the window slides, and
    # all work takes about as many times longer as a window has sentences.
    overlap: float = 0.0

    def __post_init__(self) -> None:
        check = Checks("dataset", self)
        self._check_pairs(check)
        self.source_lang, self.target_lang = map(language_code, self.directions[0])
        for key in ("source_lang", "target_lang"):
            check.that(key, bool(getattr(self, key)), "Give a language code, such as en.")
            if self.languages:
                check.one_of(key, [language_code(code) for code in self.languages])
        check.that(
            "target_lang",
            self.target_lang != self.source_lang,
            "It must differ from dataset.source_lang. To swap the direction, set both.",
        )
        check.that("columns", self.columns is None or _are_columns(self.columns), _COLUMNS)
        check.one_of("documents", DOCUMENT_MODES)
        check.at_least(300, "vocab_size")  # 260 ids are taken by bytes and special tokens
        check.at_least(2, "dev_every")
        check.at_least(1, "dev_size", "vocab_sample", "max_length", "max_ratio", "temperature")
        check.at_least(0, "context")
        check.that("overlap", 0 <= self.overlap <= 1, "Give a share of the window, from 0 to 1.")
        for key, limit in LIMITS.items():
            check.that(key, (getattr(self, key) or 0) <= limit, f"The limit is {limit:,}.")
        known = filter(None, (self.checksums or {}).values())
        check.that(
            "checksums",
            all(re.fullmatch("(?i)([0-9a-f]{32}){1,2}", checksum) for checksum in known),
            "Give each file's SHA-256 or MD5 in hexadecimal, or null to check nothing.",
        )
        # `check` would print the address, and one that is malformed cannot be redacted.
        for key, urls in ("urls", self.urls), ("mirror", filter(None, [self.mirror])):
            if not all(map(_is_address, urls)):
                raise UserError(
                    f"dataset.{key} takes addresses such as https://HOST/PATH, with any / ? # in a "
                    "password written as %2F %3F %23. For a folder, use dataset.path."
                )
        for split in SPLITS:
            split_entries(self, split)
        check.that(
            "temperature",
            self.temperature == DatasetConfig.temperature
            or not any("weight" in entry for entry in split_entries(self, "train")),
            "The weights in dataset.train decide the shares. Leave out one of the two.",
        )

    @property
    def directions(self) -> list[Direction]:
        return parse_directions(self.pairs) or [Direction(self.source_lang, self.target_lang)]

    @property
    def corpus_tags(self) -> list[str]:
        entries = split_entries(self, "train")
        return sorted({entry["tag"] for entry in entries if "tag" in entry})

    def _check_pairs(self, check: Checks) -> None:
        check.that("pairs", all(map(parse_direction, self.pairs)), FORM)
        check.that("pairs", len(set(self.pairs)) == len(self.pairs), "Name each direction once.")
        directions = parse_directions(self.pairs)
        known = [language_code(code) for code in self.languages or ()]
        for lang in (lang for direction in directions for lang in direction if known):
            problem = f"{self.name} has no {lang}. Choose from: {', '.join(known)}."
            check.that("pairs", lang in known, problem)
        check.that(
            "parser",
            not self.parser or len({direction.source for direction in directions}) < 2,
            "It parses one language, and dataset.pairs has several sources. Give their trees in "
            "CoNLL-U files instead.",
        )


def split_entries(config: DatasetConfig, split: str) -> list[dict[str, Any]]:
    """The corpora of `dataset.train`, `.dev` or `.test`, each as a checked mapping."""
    value = getattr(config, split)
    given = [] if value is None else value if isinstance(value, list) else [value]
    entries = [
        {language_code(key): name for key, name in entry.items()}
        if isinstance(entry, dict)
        else {"file": str(entry) if isinstance(entry, int) else entry}
        for entry in given
    ]
    for entry in entries:
        if problem := _entry_problem(entry, config, split):
            raise UserError(f"dataset.{split}={value} is not possible. {problem}")
    return entries


def entry_directions(entry: dict[str, Any], config: DatasetConfig) -> list[Direction]:
    """The run's directions for which an entry names one file, or else both sides."""
    asked = parse_directions(entry["pairs"]) if "pairs" in entry else config.directions
    return [
        direction
        for direction in config.directions
        if direction in asked
        and all(
            (role in entry or lang in entry) != ("file" in entry)
            for role, lang in zip(direction._fields, direction, strict=True)
        )
    ]


def _entry_problem(entry: dict[str, Any], config: DatasetConfig, split: str) -> str | None:
    langs = {lang for direction in config.directions for lang in direction}
    targets = {direction.target for direction in config.directions}
    names = {"file", "source", "target", *langs, *map(language_code, config.languages or ())}
    for key, value in entry.items():
        if key not in (*names, *_ENTRY_OPTIONS):
            return f"It has no key {key}. {suggest(key, (*names, *_ENTRY_OPTIONS))}"
        if key in ("pairs", "weight", "tag"):
            if problem := _mixing_problem(key, value, config, split):
                return problem
            continue
        if key == "columns":
            is_valid = _are_columns(value)
        elif key == "name":
            is_valid = isinstance(value, str | int)
        elif key in ("target", *targets, "annotations") and isinstance(value, list):
            is_valid = all(isinstance(name, str) and name for name in value)
        elif key == "starts" and isinstance(value, dict):
            is_valid = all(str(k).isdecimal() and isinstance(v, str) for k, v in value.items())
        else:
            is_valid = value in DOCUMENT_MODES if key == "documents" else isinstance(value, str)
        if not is_valid or not (value or (key, value) == ("annotations", [])):
            return f"See docs/data.md for what {key} takes."
    if not (served := entry_directions(entry, config)):
        return "Give either one file, or a source and a target."
    for role, own in zip(Direction._fields, zip(*served, strict=True), strict=True):
        if role in entry and len(set(own)) > 1:
            return (
                f"Which language is the {role} {entry[role]}? Write that language in place of "
                f"`{role}`, or add pairs:[{served[0]}]."
            )
    return None


def _mixing_problem(key: str, value: Any, config: DatasetConfig, split: str) -> str | None:
    if key == "pairs":
        own = list(map(str, config.directions))
        asked = value if isinstance(value, list) else [value]
        is_valid = bool(asked) and all(pair in own for pair in asked)
        return None if is_valid else f"Choose its pairs from those of the run: {', '.join(own)}."
    if split != "train":
        return f"Only a training corpus has a {key}."
    if key == "weight":
        is_valid = type(value) in (int, float) and 0 <= value <= MAX_WEIGHT
        return None if is_valid else f"A weight is a number from 0 to {MAX_WEIGHT:,}."
    is_valid = isinstance(value, str) and bool(re.fullmatch(r"[\w-]{1,40}", value, re.ASCII))
    return None if is_valid else "A tag is one short word, as in tag:bt."


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https", "ftp", "file") and parts.port != 0
    except ValueError:  # as from a port that is no number
        return False


def _are_columns(value: Any) -> bool:
    if not isinstance(value, list) or len(value) not in (2, 3):
        return False
    references = value[1] if isinstance(value[1], list) and value[1] else [value[1]]
    return all(isinstance(column, str | int) for column in [value[0], *references, *value[2:]])


def language_code(value: object) -> str:
    """YAML reads `no`, Norwegian, as false, which a text field then holds as "False"."""
    return "no" if str(value) == "False" else str(value)
