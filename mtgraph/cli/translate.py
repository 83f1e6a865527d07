"""Translate a file or standard input, one line for each line."""

import argparse
import logging
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgraph.cli import flags as model_flags
from mtgraph.cli.flags import beam_size, positive
from mtgraph.errors import UserError

if TYPE_CHECKING:
    from mtgraph.decoding.translator import Translator

log = logging.getLogger(__name__)

Groups = Iterator[list[list[str]]]


def main(arguments: list[str]) -> None:
    flags = _parser().parse_intermixed_args(arguments)
    translator = model_flags.load(flags)
    if flags.documents and not translator.model.context:
        log.warning("This model was trained with dataset.context=0, so it uses no context.")
    if translator.model.context and not flags.documents:
        log.warning("Each line is translated alone. To give this model context, add --documents.")

    from mtgraph.cli import streams

    groups = _read(flags, translator.model.source_lang)
    if flags.attention:
        groups = _draw_first(groups, translator, flags)
    with streams.output_lines(flags.output, [flags.input, flags.score]) as write:
        for lines in (_score if flags.score else _translate)(groups, translator, flags):
            write(lines)


def _parser() -> argparse.ArgumentParser:
    parser = model_flags.model_parser("translate", __doc__)
    add = parser.add_argument
    add("-i", "--input", type=Path, metavar="FILE", help="default: standard input")
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add("--attention", type=Path, metavar="FILE", help="draw the first translation's attention")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--n-best", type=beam_size, metavar="N", help="print N of: line number, score, translation")
    add(
        "--mbr", type=beam_size, metavar="N", help="of N candidates, print the most typical by chrF"
    )
    add("--score", type=Path, metavar="FILE", help="print the log-probability of these targets")
    add = parser.add_argument_group("sampling").add_argument
    add("--sample", action="store_true", help="draw translations at random instead of searching")
    add("--temperature", type=float, metavar="T", help="below 1 is more cautious")
    add("--top-k", type=positive, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int)
    return parser


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    sampling = ("sample", "temperature", "top_k", "top_p", "seed")
    return {
        **{name: getattr(flags, name) for name in sampling},
        "n_best": flags.n_best or flags.mbr,
        "mbr": flags.mbr is not None,
    }


def _read(flags: argparse.Namespace, language: str) -> Groups:
    from mtgraph.cli import streams
    from mtgraph.data.formats.readers import read_side

    if flags.input and str(flags.input) != "-":
        text = read_side(flags.input, language, "source")
        if text.document_starts is not None:
            log.info(f"{flags.input} marks documents. The output has its sentences, but no marks.")
        return streams.file_groups(streams.as_documents(text, flags.documents))
    if sys.stdin.isatty():
        log.info(f"Type sentences in {language}. Ctrl-D ends.")
    documents = streams.split_documents(streams.standard_input(), flags.documents)
    return streams.arriving_groups(documents)


def _translate(
    groups: Groups, translator: "Translator", flags: argparse.Namespace
) -> Iterator[list[str]]:
    from tqdm import tqdm

    done = 0
    with tqdm(unit=" lines", disable=None if flags.output else True, leave=False) as progress:
        for group in groups:
            numbers = range(done + 1, done + 1 + sum(map(len, group)))
            found = chain.from_iterable(translator.candidates(group, numbers, **_options(flags)))
            if flags.n_best:
                yield [
                    f"{number}\t{candidate.score:.4f}\t{candidate.text}"
                    for number, candidates in zip(numbers, found, strict=True)
                    for candidate in candidates
                ]
            else:
                yield [candidates[0].text for candidates in found]
            done += len(numbers)
            progress.update(len(numbers))


def _score(
    groups: Groups, translator: "Translator", flags: argparse.Namespace
) -> Iterator[list[str]]:
    from mtgraph.data.formats.readers import read_side

    sources = [document for group in groups for document in group]
    targets = read_side(flags.score, translator.model.target_lang, "target").lines
    if (count := sum(map(len, sources))) != len(targets):
        raise UserError(
            f"{flags.input or 'Standard input'} has {count} lines, but {flags.score} has "
            f"{len(targets)}. Give one target for each source line."
        )
    remaining = iter(targets)
    scores = translator.score_documents(sources, [[next(remaining) for _ in d] for d in sources])
    yield ["" if score is None else f"{score:.4f}" for score in chain.from_iterable(scores)]


def _draw_first(groups: Groups, translator: "Translator", flags: argparse.Namespace) -> Groups:
    from mtgraph.analysis.attention_plot import draw_attention

    is_drawn = False
    for group in groups:
        for document in group:
            if not is_drawn and any(line.strip() for line in document):
                draw_attention(translator, document, flags.attention, **_options(flags))
                is_drawn = True
        yield group
    if not is_drawn:
        raise UserError(f"The input has no sentence to draw in {flags.attention}. Give one.")
