"""Translate a test set and print its scores, or test a model's use of context."""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgraph.cli import flags as model_flags
from mtgraph.cli.flags import output_file
from mtgraph.cli.outputs import output_lines
from mtgraph.config.training import METRICS
from mtgraph.errors import UserError
from mtgraph.evaluation import metrics
from mtgraph.metrics import DEFAULT_METRICS, metric_named
from mtgraph.metrics.metric import Metric
from mtgraph.metrics.tokenization import TOKENIZERS, bleu_metric

if TYPE_CHECKING:
    from mtgraph.evaluation.test_sets import TestSet
    from mtgraph.translation.translator import Translator

CONTEXTS = ["own", "none", "other"]
# By name, a model and the context that it gets. The first is tested against each of the others.
Conditions = dict[str, tuple["Translator", str]]

EXAMPLES = [
    "mtgraph evaluate runs/news --source test.en --reference test.de",
    "mtgraph evaluate runs/news --source test.en --reference a.de --reference b.de --json",
    "mtgraph evaluate runs/news --source test.en --reference test.de --metrics chrf++,ter",
    "mtgraph evaluate runs/news --source wmt.xml --reference wmt.xml --translator all",
    "mtgraph evaluate runs/chats --source chats.csv --reference chats.csv --documents",
    "mtgraph evaluate runs/chats --contrastive anaphora.json --context all -o items.csv",
    "mtgraph evaluate runs/chats --contrastive anaphora.json --baseline runs/sentences",
    "mtgraph evaluate runs/chats --cxmi",
]


def main(arguments: list[str]) -> None:
    parser = _parser()
    flags = parser.parse_args(arguments)
    _check(parser, flags)
    if flags.tokenize:
        bleu_metric(flags.tokenize)  # If it lacks a package, say so before translating.
    translator = model_flags.load(flags)

    from mtgraph.evaluation import contrastive, cxmi

    if flags.contrastive:
        result, describe = _score_contrastive(translator, flags), contrastive.describe
    elif flags.cxmi:
        result, describe = _score_cxmi(translator, flags), cxmi.describe
    else:
        result, shown = _score_test_set(translator, flags)
        describe = partial(metrics.describe, metrics=shown)
    print(json.dumps(result, indent=2) if flags.json else describe(result))


def add_context_files(add: Callable[..., Any]) -> None:
    add(
        "--context-files",
        type=Path,
        nargs=2,
        metavar=("SOURCE", "TARGET"),
        help="ContraPro's context sentences",
    )


def add_metrics(add: Callable[..., Any]) -> None:
    add(
        "--metrics",
        type=comma_separated,
        metavar="NAMES",
        help=f"of {', '.join(METRICS)} and your own module.function (default: "
        f"{','.join(DEFAULT_METRICS)})",
    )
    add("--tokenize", choices=TOKENIZERS, help="BLEU's tokeniser (default: by the target's script)")


def comma_separated(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty name. Write a,b without spaces.")
    return list(dict.fromkeys(name.lower() if name.lower() in METRICS else name for name in names))


def cache_dir() -> Path:
    """The default of the key `cache_dir`, for commands that take no keys."""
    from mtgraph.cli.hydra.compose import compose

    return Path(compose([]).cache_dir).expanduser()


def _check(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    is_dev = flags.cxmi and not flags.source
    if [bool(flags.source), bool(flags.reference)] != [not (flags.contrastive or is_dev)] * 2:
        parser.error("give both --source and --reference, or --contrastive alone, or --cxmi alone")
    if flags.contrastive and (flags.tokenize or flags.translator or flags.cxmi):
        parser.error("--tokenize, --translator and --cxmi do not go with --contrastive")
    if (flags.context_files or flags.losses) and not flags.contrastive:
        parser.error("--context-files and --losses go with --contrastive")
    if flags.cxmi and (flags.output or flags.tokenize or flags.baseline or flags.context == "none"):
        parser.error("-o, --tokenize, --baseline and --context none do not go with --cxmi")
    if flags.metrics and (flags.contrastive or flags.cxmi):
        parser.error("--metrics does not go with --contrastive or --cxmi")
    if flags.annotations and not flags.source:
        parser.error("--annotations goes with --source")
    if is_dev and flags.translator:
        parser.error("--translator goes with --reference")


def _parser() -> argparse.ArgumentParser:
    parser = model_flags.model_parser("evaluate", __doc__, EXAMPLES)
    parser.add_argument(
        "--context",
        choices=[*CONTEXTS, "all"],
        help="the context of each sentence: its own, none, or another document's; all tests the "
        "first against the other two (default: own with --documents, --contrastive or --cxmi, "
        "else none)",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="RUN", help="another model, to test this one against"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=output_file,
        metavar="FILE",
        help="also write the translations, or for a contrastive set each item's scores as CSV",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    add = parser.add_argument_group("a test set, in any format that `prepare` reads").add_argument
    add("--source", type=Path, metavar="FILE", help="the sentences to translate")
    add(
        "--reference",
        type=Path,
        action="append",
        metavar="FILE",
        help="their translations; repeat it for several. A table or XML file may be both",
    )
    add(
        "--translator",
        metavar="NAMES",
        help="which of a file's references to use: B, A,C or all (default: translator A of WMT's "
        "XML, and every reference column of a table)",
    )
    add_metrics(add)
    add(
        "--cxmi",
        action="store_true",
        help="do not translate, but measure how much likelier context makes the references "
        "(without --source: those of the run's dev set)",
    )
    add = parser.add_argument_group("a contrastive set").add_argument
    add("--contrastive", type=Path, metavar="FILE", help="DiscEvalMT, Voita et al. or ContraPro")
    add_context_files(add)
    add(
        "--losses",
        type=output_file,
        metavar="FILE",
        help="also write each candidate's loss, one a line, for the set's own script",
    )
    return parser


def _conditions(translator: "Translator", context: str, flags: argparse.Namespace) -> Conditions:
    contexts = CONTEXTS if context == "all" else [context]
    conditions = {name: (translator, name) for name in contexts}
    if flags.baseline:
        other = model_flags.load(argparse.Namespace(**vars(flags) | {"runs": [flags.baseline]}))
        ours, theirs = (f"{t.model.source_lang}-{t.model.target_lang}" for t in (translator, other))
        if ours != theirs:
            raise UserError(f"--baseline {flags.baseline} is for {theirs}. Name one for {ours}.")
        conditions["baseline"] = other, contexts[0]
    return conditions


def _say_context(translator: "Translator", context: str | None, documents: str) -> None:
    model_flags.say_context(translator, "own" if context == "all" else context, documents)


def _score_contrastive(translator: "Translator", flags: argparse.Namespace) -> dict[str, Any]:
    from mtgraph.evaluation.contrastive import answer, item_records, summarize
    from mtgraph.evaluation.contrastive_sets import read_items
    from mtgraph.evaluation.spreadsheets import as_sheet

    items = read_items(flags.contrastive, flags.context_files)
    conditions = _conditions(translator, flags.context or "own", flags)
    _say_context(translator, flags.context or "own", "the set's items")
    cache = None if flags.int8 else cache_dir()  # The cache knows a model by its float weights.
    with (
        output_lines(flags.output or Path(os.devnull)) as write_items,
        output_lines(flags.losses or Path(os.devnull)) as write_losses,
    ):
        answers = {
            name: answer(t, items, context, cache) for name, (t, context) in conditions.items()
        }
        # Without a byte order mark, Excel does not read UTF-8.
        write_items(["\N{BYTE ORDER MARK}" + as_sheet(item_records(answers))])
        first = answers.pop(next(iter(answers)))
        write_losses(str(loss) for own in first for loss in own.losses)
    return summarize(first, answers)


def _score_cxmi(translator: "Translator", flags: argparse.Namespace) -> dict[str, Any]:
    from mtgraph.analysis.runs import read_dev_set
    from mtgraph.evaluation.cxmi import evaluate_cxmi

    if flags.source:
        test = _read_test_set(translator, flags, blank_lines_separate=True)
    else:
        test = read_dev_set(Path(flags.runs[0]).expanduser(), translator.model)
    if test.document_starts is None:
        raise UserError(
            f"The dev set of {flags.runs[0]} has no documents. Give --source and --reference."
        )
    context = flags.context or "own"
    _say_context(translator, context, f"{len(test.document_starts)} documents")
    return evaluate_cxmi(translator, test, CONTEXTS if context == "all" else [context])


def _score_test_set(
    translator: "Translator", flags: argparse.Namespace
) -> tuple[dict[str, Any], list[Metric]]:
    """The scores, which always have BLEU and chrF, and the metrics that were asked for."""
    from mtgraph.evaluation.significance import paired_bootstrap
    from mtgraph.evaluation.test_sets import documents_in_context, translate_in_context

    test = _read_test_set(translator, flags, flags.documents)
    sources, starts = test.sources, test.document_starts
    names = flags.metrics or DEFAULT_METRICS
    target = translator.model.target_lang, test.references[0], flags.tokenize, flags.device
    measured = {name: metric_named(name, *target) for name in ["bleu", *names]}
    context = flags.context or ("own" if flags.documents else None)
    if context in ("other", "all"):
        if starts is None:
            raise UserError(
                f"--context {context} needs documents in {flags.source}. Add --documents."
            )
        documents_in_context(sources, starts, "other")  # If they are too few, say so first.
    elif starts is None and context == "own":
        context = None
    conditions = _conditions(translator, context or "none", flags)
    _say_context(translator, context, f"{len(starts or [])} documents")
    first, first_context = conditions.pop(next(iter(conditions)))
    for other, _ in conditions.values():
        other.annotated(sources[:1])  # If a baseline lacks annotations, say so first.
    with output_lines(flags.output or Path(os.devnull)) as write:
        lines = translate_in_context(first, sources, starts, first_context)
        write(lines)

    def score(lines: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        scores, statistics = _scores(lines, test, translator, flags.tokenize), {}
        for name, metric in measured.items():
            if conditions or name not in scores:
                statistics[name] = metric.statistics(sources, lines, test.references)
                scores[name] = metric.score(statistics[name])
                scores[metrics.signature_key(metric)] = metric.signature(len(test.references))
        return scores, statistics

    scores, statistics = score(lines)
    for name, (other, other_context) in conditions.items():
        theirs, their_statistics = score(
            translate_in_context(other, sources, starts, other_context)
        )
        tests = {
            key: {
                "gain": scores[key] - theirs[key],
                "p": paired_bootstrap(metric, statistics[key], their_statistics[key]),
            }
            for key, metric in measured.items()
        }
        scores.setdefault("against", {})[name] = theirs | tests["bleu"] | {"tests": tests}
    scores |= {"references": test.names} if test.names else {}
    return scores, [measured[name] for name in names]


def _read_test_set(
    translator: "Translator", flags: argparse.Namespace, blank_lines_separate: bool
) -> "TestSet":
    from mtgraph.evaluation.test_sets import read_test_set

    languages = translator.model.source_lang, translator.model.target_lang
    annotations = translator.annotation_files(flags.source, flags.annotations)
    return read_test_set(
        flags.source,
        flags.reference,
        languages,
        flags.translator,
        blank_lines_separate,
        annotations,
    )


def _scores(
    lines: list[str], test: "TestSet", translator: "Translator", tokenize: str | None
) -> dict[str, Any]:
    from mtgraph.evaluation.consistency import term_consistency

    languages = translator.model.source_lang, translator.model.target_lang
    scores = metrics.score(lines, test.references, languages[1], test.document_starts, tokenize)
    if test.document_starts is not None:
        ours, *theirs = (
            term_consistency(test.sources, text, test.document_starts, *languages)
            for text in (lines, *test.references)
        )
        scores["term_consistency"] = ours | {"references": [own["ltcr"] for own in theirs]}
    return scores
