"""The parser of every command with flags, and the flags that several commands share."""

import argparse
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mtgraph
from mtgraph import memory
from mtgraph.cli import outputs
from mtgraph.config.model import DECODING_LIMITS
from mtgraph.errors import UserError

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator


class Parser(argparse.ArgumentParser):
    """An argument parser that refuses a repeated flag, and an output that is an input.

    A flag of `type=output_file` names an output. Any other path is an input, and is never replaced.
    """

    def __init__(self, command: str, description: str | None, examples: Sequence[str]) -> None:
        super().__init__(
            f"mtgraph {command}",
            description=description,
            epilog="examples:\n" + textwrap.indent("\n".join(examples), "  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for name in (None, "store"):
            self.register("action", name, _StoreOnce)

    def parse_args(self, arguments: Sequence[str]) -> argparse.Namespace:  # type: ignore[override]
        flags = self.parse_intermixed_args(arguments)
        inputs: list[Path] = []
        flags.outputs = []
        for action in self._actions:
            value = getattr(flags, action.dest, None)
            paths = flags.outputs if action.type is output_file else inputs
            values = value if isinstance(value, list) else [value]
            paths += [path for path in values if isinstance(path, Path)]
        outputs.check(inputs, flags.outputs)
        return flags


class _StoreOnce(argparse.Action):
    """The action of a flag with a value. argparse's own keeps the last value and drops the rest."""

    def __call__(
        self, parser: argparse.ArgumentParser, flags: Any, value: Any, name: str | None = None
    ) -> None:
        given = vars(flags).setdefault("_given", set())
        if name and self.dest in given and getattr(flags, self.dest) != value:
            raise argparse.ArgumentError(self, "it is given twice, with two values. Keep one.")
        given.add(self.dest)
        setattr(flags, self.dest, value)


def output_file(text: str) -> Path:
    return Path(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not possible. Use a whole number, 1 or more.")
    return int(text)


def up_to(limit: int) -> Callable[[str], int]:
    """The type of a flag that takes a whole number from 1 to `limit`."""

    def number(text: str) -> int:
        if positive(text) > limit:
            raise argparse.ArgumentTypeError(f"{text} is not possible. The limit is {limit:,}.")
        return int(text)

    return number


beam_size = up_to(DECODING_LIMITS["beam"])


def new_folder(path: Path) -> Path:
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} exists already. Name a new or empty folder.")
    return path.resolve()


def add_trust(parser: Parser) -> None:
    parser.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="TARGET",
        help="allow the import of a graph or layer from outside mtgraph; repeat it for each",
    )


def add_languages(parser: Parser) -> None:
    add = parser.add_argument_group("for a multilingual model").add_argument
    add("--target-lang", metavar="L", help="the language to translate into, such as fr")
    add("--source-lang", metavar="L", help="the source's language, where the model has several")


def add_memory(parser: Parser) -> None:
    parser.add_argument(
        "--memory",
        type=Path,
        metavar="FILE",
        help="a translation memory, in any format of a corpus: a line reads its best matches",
    )


def add_documents(parser: Parser) -> None:
    group = parser.add_argument_group(
        "for a model with context",
        "It is used within the documents that the input marks, by markup or by blank lines.",
    )
    add = partial(group.add_mutually_exclusive_group().add_argument, action="store_true")
    add("--no-context", help="translate each line alone")
    add("--one-document", help="read the whole input as one document, across blank lines")
    add("--documents", help="read an input that marks no documents as one")


def document_rule(flags: argparse.Namespace, has_context: bool) -> str:
    from mtgraph.evaluation import documents  # Here, as `--help` should be quick.

    if flags.one_document or flags.documents:
        return documents.ONE if flags.one_document else documents.ALWAYS
    return documents.IF_PARTED if has_context else documents.LINES


def asked_context(flags: argparse.Namespace) -> str | None:
    return "none" if flags.no_context else "own" if flags.documents or flags.one_document else None


def model_parser(command: str, description: str | None, examples: Sequence[str]) -> Parser:
    """A parser with the flags that `translate` and `evaluate` share."""
    parser = Parser(command, description, examples)
    add = parser.add_argument
    add(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="a run, checkpoint or model; several are an ensemble",
    )
    add_memory(parser)
    add_documents(parser)
    add_languages(parser)
    add = parser.add_argument_group("for a graph that reads annotations").add_argument
    add(
        "--annotations",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="the source's trees in CoNLL-U, or its edges; repeat it for both (default: "
        "SOURCE.conllu and SOURCE.edges)",
    )
    add("--parser", metavar="NAME", help="the spaCy pipeline for plain text (default: the model's)")
    add = parser.add_argument_group("model and search").add_argument
    add("--beam", type=beam_size, metavar="N", help="beam size (default: the model's)")
    add("--length-penalty", type=float, metavar="ALPHA", help="higher gives longer translations")
    add(
        "--batch-tokens",
        type=up_to(DECODING_LIMITS["batch_tokens"]),
        metavar="N",
        help="source tokens decoded at once",
    )
    add(
        "--sentence-tokens",
        type=int,
        metavar="N",
        help="translate a line of over N tokens sentence by sentence; 0 does so for every line "
        "(default: by the model's training lines)",
    )
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--int8", action="store_true", help="multiply in 8 bits, on the CPU")
    add(
        "--precision",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="of the search on a GPU (default: the fastest that is safe)",
    )
    add_trust(parser)
    return parser


def load(flags: argparse.Namespace, is_directed: bool = True) -> "Translator":
    """Load the runs. The flags take the place of the model's own settings.

    is_directed: whether a multilingual model needs its direction now.
    """
    with memory.loading():
        translator = mtgraph.load(
            *flags.runs,
            device=flags.device,
            int8=flags.int8,
            precision=flags.precision,
            trust=flags.trust,
            parser=flags.parser,
        )
    if is_directed or flags.source_lang or flags.target_lang:
        translator = translator.for_languages(flags.source_lang, flags.target_lang)
    memory.reuse_freed_memory()
    given = {name: getattr(flags, name) for name in ("beam", "length_penalty", "batch_tokens")}
    changes = {name: value for name, value in given.items() if value is not None}
    translator.model.decoding = replace(translator.model.decoding, **changes)
    translator.batch_tokens = flags.batch_tokens
    if flags.sentence_tokens is not None:
        translator.model.sentence_tokens = flags.sentence_tokens
    return translator.with_memory(flags.memory) if flags.memory else translator
