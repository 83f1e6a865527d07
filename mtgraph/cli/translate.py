"""Translate a file or standard input: one line for each line, or a document in its own format."""

import argparse
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from mtgraph.cli import controls, formatted, outputs, parts
from mtgraph.cli import flags as model_flags
from mtgraph.cli.controls import Controls
from mtgraph.cli.flags import beam_size, output_file, positive, up_to
from mtgraph.cli.parts import Group
from mtgraph.config.training import MAX_PROCESSES
from mtgraph.data.formats.readers import SideFile, read_side
from mtgraph.data.formats.rows import Layout
from mtgraph.data.windows import NO_LIMIT
from mtgraph.distributed import affinity
from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.supervisor import supervise
from mtgraph.errors import UserError, explain
from mtgraph.evaluation.documents import IF_PARTED, LINES, document_starts, say_context
from mtgraph.evaluation.kept import ModelFiles

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)

Groups = Iterator[Group]
EXAMPLES = [
    "mtgraph translate runs/news -i test.en -o test.de",
    "mtgraph translate runs/news -i guide.md -o guide.de.md",
    "mtgraph translate runs/news --n-best 5 -i test.en",
    "mtgraph translate runs/manuals --memory manuals.tmx -i new.en --retrieved",
    "mtgraph translate runs/chats -i chats.csv -o chats.de",
    "mtgraph translate runs/chats --one-document -i article.en",
    "mtgraph translate runs/de-en --sample --top-k 10 -i monolingual.de -o synthetic.en",
    "mtgraph translate runs/big -i train.en -o distilled.de --shard 2/16 --nproc 4",
]


def main(arguments: list[str]) -> None:
    flags = _parser().parse_args(arguments)
    controls.check_flags(flags)
    if flags.mbr_metric and not flags.mbr:
        raise UserError("--mbr-metric goes with --mbr. Add it, as in --mbr 8.")
    if formatted.format_of(flags) != "lines":
        formatted.translate(flags, _options(flags))
        return
    if flags.shard or flags.nproc > 1:
        if outputs.is_stream(flags.input) or outputs.is_stream(flags.output):
            raise UserError("--shard and --nproc need files. Name them with -i and -o.")
        if flags.score or flags.attention:
            raise UserError("--shard and --nproc only translate. Leave out --score or --attention.")
    is_alone = flags.nproc == 1
    used = _run(flags) if is_alone else supervise(partial(_run_rank, flags), flags.nproc, False)
    if not flags.shard:  # A shard that started late would make its parts again.
        parts.remove(used)


def _run_rank(flags: argparse.Namespace, me: Rank) -> list[Path]:
    """One of --nproc: a shard of the shard, on a GPU or on cores of its own."""
    import torch

    gpus = 0 if flags.int8 or flags.device not in (None, "cuda") else torch.cuda.device_count()
    flags.device = f"cuda:{me.number % gpus}" if gpus else flags.device
    cores = affinity.cores_of(affinity.allowed_cpus())
    torch.set_num_threads(affinity.bind(affinity.share(cores, me.number, me.size)))
    index, count = flags.shard or (0, 1)
    flags.shard = index + count * me.number, count * me.size
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if me.number:
        logging.getLogger("mtgraph").setLevel(logging.WARNING)
    try:
        with outputs.watched():
            outputs.check([], flags.outputs)
            return _run(flags, has_bar=not me.number)
    except OSError as error:
        raise UserError(explain(error)) from error


def _run(flags: argparse.Namespace, has_bar: bool = True) -> list[Path]:
    """Write the output, unless other shards have parts to make yet. Returns its parts, if any."""
    models = ModelFiles(flags.runs, flags.trust, flags.parser)
    translator = model_flags.load(flags)
    flags.memory = translator.memory and translator.memory.key  # Parts go by all of its files.
    file, documents = _read(flags, translator)
    groups = parts.file_groups(documents) if file else parts.arriving_groups(documents)
    steering = Controls(flags, translator, file)
    if flags.attention:
        groups = _draw_first(groups, steering)
    is_long = file and file.lines > parts.PART_LINES and not outputs.is_stream(flags.output)
    paths: list[Path] = []
    translate = partial(_translate, steering)
    disable = None if flags.output and has_bar else True
    with tqdm(total=file and file.lines, unit=" lines", disable=disable, leave=False) as bar:
        if flags.score:
            output = _score(groups, steering)
        elif flags.shard or (is_long and not flags.attention):
            paths = parts.make(flags, models, documents, translate, bar.update)
            output = map(parts.lines_of, paths)
        else:
            output = _in_turn(groups, translate, bar.update)
        if not (missing := sum(not path.exists() for path in paths)):
            with outputs.output_lines(flags.output) as write:
                for lines in output:
                    write(lines)
                steering.check_all_used()
        elif flags.nproc == 1:
            log.info(f"This shard is done. {flags.output} waits for {missing} parts of the others.")
    return paths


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
    add("-o", "--output", type=output_file, metavar="FILE", help="default: standard output")
    formatted.add_flag(parser)
    add(
        "--attention",
        type=output_file,
        metavar="FILE",
        help="draw the first translation's attention",
    )
    add = parser.add_argument_group("a large file").add_argument
    add("--nproc", type=up_to(MAX_PROCESSES), default=1, metavar="N", help="use N processes")
    add("--shard", type=_shard, metavar="K/N", help="be the K-th of N jobs that share the file")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--n-best", type=beam_size, metavar="N", help="print N of: line number, score, translation")
    add("--mbr", type=beam_size, metavar="N", help="of N candidates, print the most typical one")
    add("--score", type=Path, metavar="FILE", help="print the log-probability of these targets")
    parser.add_argument("--mbr-metric", metavar="NAME", help="what --mbr goes by (default: chrf)")
    controls.add_flags(parser)
    add = parser.add_argument_group("sampling").add_argument
    add("--sample", action="store_true", help="draw translations at random instead of searching")
    add("--temperature", type=float, metavar="T", help="below 1 is more cautious")
    add("--top-k", type=positive, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="another seed gives other samples (default: 1)")
    return parser


def _shard(text: str) -> tuple[int, int]:
    """K/N as (K - 1, N)."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text} is not possible. Of 4 jobs, use 1/4 to 4/4.")
    return int(index) - 1, int(count)


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    sampling = ("sample", "temperature", "top_k", "top_p", "seed")
    return {
        **{name: getattr(flags, name) for name in sampling},
        "n_best": flags.n_best or flags.mbr,
        "mbr": flags.mbr is not None,
        "mbr_metric": flags.mbr_metric,
    }


def _read(
    flags: argparse.Namespace, translator: "Translator"
) -> tuple[SideFile | None, Iterator[parts.Document]]:
    model, asked = translator.model, model_flags.asked_context(flags)
    rule = model_flags.document_rule(flags, bool(model.context) and not flags.no_context)
    if not flags.input or str(flags.input) == "-":
        if flags.annotations:
            raise UserError("--annotations needs the source in a file. Name it with -i.")
        if translator.annotator:
            translator.annotator.check()
        if sys.stdin.isatty():
            log.info(f"Type sentences in {model.source_lang}. Ctrl-D ends.")
            rule = LINES if rule == IF_PARTED else rule  # Who types a line waits for its answer.
        awaited = "any documents in the input. Each is answered at its end"
        if tells := bool(asked) or model.context < NO_LIMIT:
            say_context(model.context, asked, rule != LINES and awaited)
        return None, parts.piped_documents(rule, tells)

    flags.annotations = translator.annotation_files(flags.input, flags.annotations)
    layout = Layout((model.source_lang,), ("source",), other_lang=model.target_lang)
    file, starts = SideFile(flags.input, layout, flags.annotations), None

    def lines() -> Iterator[str]:
        return (line for line, _ in file)

    if file.documents is not None:
        log.info(f"{flags.input} marks documents. The output has its sentences, but no marks.")
    if rule != LINES:
        marked = [n for n, (_, opens) in enumerate(file) if opens] if file.documents else None
        starts = document_starts(lines, file.lines, marked, rule, flags.input, flags.runs)
    say_context(model.context, asked, starts and len(starts))
    return file, parts.as_documents(lines(), starts)


def _in_turn(
    groups: Groups, translate: Callable[[Group, int], list[str]], advance: Callable[[int], object]
) -> Iterator[list[str]]:
    done = 0
    for group in groups:
        yield translate(group, done)
        done += (size := sum(map(len, group)))
        advance(size)


def _translate(steering: Controls, group: Group, before: int) -> list[str]:
    """The output for a group that follows `before` lines."""
    from mtgraph.translation.request import log_warnings  # Here, as `--help` should be quick.

    translator, flags = steering.translator, steering.flags
    numbers = range(before + 1, before + 1 + sum(map(len, group)))
    options = _options(flags) | steering.options(numbers)
    found = list(chain(*translator.translations(group, numbers, **options)))
    log_warnings(found)
    if flags.n_best:
        return [
            f"{number}\t{candidate.score:.4f}\t{candidate.text}"
            for number, line in zip(numbers, found, strict=True)
            for candidate in line.candidates
        ]
    texts = [line.candidates[0].text for line in found]
    return steering.with_retrieved(steering.aligned(texts, group, texts), found)


def _score(groups: Groups, steering: Controls) -> Iterator[list[str]]:
    translator, flags = steering.translator, steering.flags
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
    lines = ["" if score is None else f"{score:.4f}" for score in chain.from_iterable(scores)]
    yield steering.aligned(lines, sources, targets)


def _draw_first(groups: Groups, steering: Controls) -> Groups:
    from mtgraph.analysis.attention_plot import draw_attention

    flags, is_drawn = steering.flags, False
    options = _options(flags) | steering.options()
    for group in groups:
        for document in group:
            if not is_drawn and any(line.strip() for line in document):
                draw_attention(steering.translator, document, flags.attention, **options)
                is_drawn = True
        yield group
    if not is_drawn:
        raise UserError(f"The input has no sentence to draw in {flags.attention}. Give one.")
