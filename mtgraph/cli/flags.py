"""The flags that `translate` and `evaluate` share."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING

import mtgraph
from mtgraph import memory

if TYPE_CHECKING:
    from mtgraph.decoding.translator import Translator


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not possible. Use a whole number, 1 or more.")
    return int(text)


def model_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"mtgraph {command}", description=description)
    add = parser.add_argument
    add(
        "runs", nargs="+", metavar="RUN", help="a run, checkpoint or model; several are an ensemble"
    )
    add("--documents", action="store_true", help="use context; blank lines separate documents")
    add("--beam", type=positive, metavar="N", help="beam size (default: the model's)")
    add("--length-penalty", type=float, metavar="ALPHA", help="higher gives longer translations")
    add("--batch-tokens", type=positive, metavar="N", help="source tokens decoded at once")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--int8", action="store_true", help="multiply in 8 bits, on the CPU")
    add("--trust", action="append", default=[], metavar="TARGET", help="import this custom graph")
    return parser


def load(flags: argparse.Namespace) -> "Translator":
    """The flags take the place of the model's own settings."""
    with memory.loading():
        translator = mtgraph.load(
            *flags.runs, device=flags.device, int8=flags.int8, trust=flags.trust
        )
    memory.reuse_freed_memory()
    given = {name: getattr(flags, name) for name in ("beam", "length_penalty", "batch_tokens")}
    changes = {name: value for name, value in given.items() if value is not None}
    translator.model.decoding = replace(translator.model.decoding, **changes)
    return translator
