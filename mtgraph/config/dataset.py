"""Where a corpus comes from, and how it becomes token ids."""

from dataclasses import dataclass, field
from typing import Any

from mtgraph.config.checks import Checks

DOCUMENT_MODES = ("auto", "blank", "none")


@dataclass
class DatasetConfig:
    """docs/data.md explains each key."""

    name: str = "custom"
    path: str | None = None
    source_lang: str = "en"
    target_lang: str = "de"
    languages: list[str] | None = None

    # A file name, a mapping of names and reading options, or a list of these.
    train: Any = None
    dev: Any = None
    test: Any = None
    prefix: str = ""
    columns: list[Any] | None = None
    documents: str = "auto"
    document_marker: str | None = None
    dev_size: int = 2000
    dev_every: int | None = None

    urls: list[str] = field(default_factory=list)
    checksums: dict[str, str] | None = None
    mirror: str | None = None
    instructions: str | None = None

    vocab_size: int = 8000
    joint_vocab: bool = True
    vocab_sample: int = 500_000
    max_length: int = 256
    max_ratio: float = 9.0
    context: int = 0

    def __post_init__(self) -> None:
        self.source_lang = language_code(self.source_lang)
        self.target_lang = language_code(self.target_lang)
        check = Checks("dataset", self)
        for key in ("source_lang", "target_lang"):
            check.that(key, bool(getattr(self, key)), "Give a language code, such as en.")
            if self.languages:
                check.one_of(key, [language_code(code) for code in self.languages])
        check.that(
            "target_lang",
            self.target_lang != self.source_lang,
            "It must differ from dataset.source_lang. To swap the direction, set both.",
        )
        check.that(
            "columns",
            self.columns is None or len(self.columns) in (2, 3),
            "Give [SOURCE,TARGET] or [SOURCE,TARGET,DOCUMENT], by name or by number from 1.",
        )
        check.one_of("documents", DOCUMENT_MODES)
        check.at_least(300, "vocab_size")  # 260 ids are taken by bytes and special tokens
        check.at_least(2, "dev_every")
        check.at_least(1, "dev_size", "vocab_sample", "max_length", "max_ratio")
        check.at_least(0, "context")


def language_code(value: object) -> str:
    """YAML reads `no`, Norwegian, as false, which a text field then holds as "False"."""
    return "no" if str(value) == "False" else str(value)
