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
SHORT_SHARE = 0.7
EXAMPLES = [
    "mtgraph translate runs/news -i test.en -o test.de",
    "mtgraph translate runs/news --n-best 5 -i test.en",
    "mtgraph translate runs/chats --documents -i chats.csv -o chats.de",
    "mtgraph translate runs/de-en --sample --top-k 10 -i monolingual.de -o synthetic.en",
]


def main(arguments: list[str]) -> None:
    flags = _parser().parse_intermixed_args(arguments)
    translator = model_flags.load(flags)

    from mtgraph.cli import streams

    groups = _read(flags, translator)
    if flags.attention:
        groups = _draw_first(groups, translator, flags)
    with streams.output_lines(
        flags.output, [flags.input, flags.score, *flags.annotations]
    ) as write:
        for lines in (_score if flags.score else _translate)(groups, translator, flags):
            write(lines)


def _parser() -> argparse.ArgumentParser:
    parser = model_flags.model_parser("translate", __doc__, EXAMPLES)
    add = parser.add_argument
    add(
        "-i",
        "--input",
        type=Path,
        metavar="FILE",
        help="in any format that `prepare` reads (default: standard input)",
    )
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add("--attention", type=Path, metavar="FILE", help="draw the first translation's attention")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--n-best", type=beam_size, metavar="N", help="print N of: line number, score, translation")
    add("--mbr", type=beam_size, metavar="N", help="of N candidates, print the most typical one")
    add("--score", type=Path, metavar="FILE", help="print the log-probability of these targets")
    add = parser.add_argument_group("sampling").add_argument
    add("--sample", action="store_true", help="draw translations at random instead of searching")
    add("--temperature", type=float, metavar="T", help="below 1 is more cautious")
    add("--top-k", type=positive, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="another seed gives other samples (default: 1)")
    return parser


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    sampling = ("sample", "temperature", "top_k", "top_p", "seed")
    return {
        **{name: getattr(flags, name) for name in sampling},
        "n_best": flags.n_best or flags.mbr,
        "mbr": flags.mbr is not None,
    }


def _read(flags: argparse.Namespace, translator: "Translator") -> Groups:
    from mtgraph.cli import streams

    language, marks = translator.model.source_lang, "the documents between blank lines"
    if flags.input and str(flags.input) != "-":
        text = translator.read(flags.input, *flags.annotations)
        if text.document_starts is not None:
            log.info(f"{flags.input} marks documents. The output has its sentences, but no marks.")
            marks = f"{len(text.document_starts)} documents"
        groups = streams.file_groups(streams.as_documents(text, flags.documents))
    else:
        if flags.annotations:
            raise UserError("--annotations needs the source in a file. Name it with -i.")
        if translator.annotator:
            translator.annotator.check()
        if sys.stdin.isatty():
            log.info(f"Type sentences in {language}. Ctrl-D ends.")
        documents = streams.split_documents(streams.standard_input(), flags.documents)
        groups = streams.arriving_groups(documents)
    model_flags.say_context(translator, "own" if flags.documents else None, marks)
    return groups


def _translate(
    groups: Groups, translator: "Translator", flags: argparse.Namespace
) -> Iterator[list[str]]:
    from tqdm import tqdm

    done, shortened = 0, []
    with tqdm(unit=" lines", disable=None if flags.output else True, leave=False) as progress:
        for group in groups:
            numbers = range(done + 1, done + 1 + sum(map(len, group)))
            found = list(chain(*translator.candidates(group, numbers, **_options(flags))))
            for number, line, candidates in zip(numbers, chain(*group), found, strict=True):
                if _lost_a_sentence(line, candidates[0].text, translator):
                    shortened.append(number)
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
    if shortened:
        more = f" and {len(shortened) - 1} more" if len(shortened) > 1 else ""
        log.warning(
            f"A sentence seems to be missing from the translation of line {shortened[0]}{more}. "
            "--sentence-tokens 0 translates every line sentence by sentence."
        )


def _lost_a_sentence(source: str, translation: str, translator: "Translator") -> bool:
    """Whether the translation has fewer sentences, and is also much shorter."""
    from mtgraph.decoding.pieces import sentences

    if translator.model.sentence_tokens == 0:
        return False
    if len(sentences(source)) <= len(sentences(translation)):
        return False
    (written,) = translator.model.subwords.target.encode([translation])
    return len(written) < SHORT_SHARE * len(translator.source_ids([source])[0])


def _score(
    groups: Groups, translator: "Translator", flags: argparse.Namespace
) -> Iterator[list[str]]:
    from mtgraph.data.formats.readers import read_side

    sources = [document for group in groups for document in group]
    targets = read_side(
        flags.score, translator.model.target_lang, "target", translator.model.source_lang
    ).lines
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
