"""Translate a test set and print sacreBLEU's BLEU and chrF, or score a contrastive set."""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgraph.cli import flags as model_flags
from mtgraph.errors import UserError
from mtgraph.evaluation import metrics
from mtgraph.evaluation.tokenization import TOKENIZERS, bleu_metric

if TYPE_CHECKING:
    from mtgraph.decoding.translator import Translator

EXAMPLES = [
    "mtgraph evaluate runs/news --source test.en --reference test.de",
    "mtgraph evaluate runs/news --source test.en --reference a.de --reference b.de --json",
    "mtgraph evaluate runs/news --source wmt.xml --reference wmt.xml --translator all",
    "mtgraph evaluate runs/chats --source chats.csv --reference chats.csv --documents",
    "mtgraph evaluate runs/chats --contrastive anaphora.json --context none",
]


def main(arguments: list[str]) -> None:
    parser = _parser()
    flags = parser.parse_intermixed_args(arguments)
    if [bool(flags.source), bool(flags.reference)] != [not flags.contrastive] * 2:
        parser.error("give both --source and --reference, or --contrastive alone")
    if flags.contrastive and (flags.output or flags.tokenize or flags.translator):
        parser.error("-o, --tokenize and --translator go with --source, not with --contrastive")
    if flags.context_files and not flags.contrastive:
        parser.error("--context-files goes with --contrastive")
    if flags.tokenize:
        bleu_metric(flags.tokenize)  # If it lacks a package, say so before translating.
    translator = model_flags.load(flags)

    from mtgraph.evaluation import contrastive

    if flags.contrastive:
        context = flags.context or "own"
        model_flags.say_context(translator, context, "the set's items")
        result = contrastive.evaluate_contrastive(
            translator, flags.contrastive, context, flags.context_files
        )
        text = contrastive.describe(result)
    else:
        result = _score_test_set(translator, flags)
        text = metrics.describe(result)
    print(json.dumps(result, indent=2) if flags.json else text)


def _parser() -> argparse.ArgumentParser:
    parser = model_flags.model_parser("evaluate", __doc__, EXAMPLES)
    parser.add_argument(
        "--context",
        choices=["own", "none", "other"],
        help="the context of each sentence: its own, none, or another document's (default: own "
        "with --documents or --contrastive, else none)",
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
    add("--tokenize", choices=TOKENIZERS, help="BLEU's tokeniser (default: by the target's script)")
    add("-o", "--output", type=Path, metavar="FILE", help="also write the translations")
    add = parser.add_argument_group("a contrastive set").add_argument
    add("--contrastive", type=Path, metavar="FILE", help="DiscEvalMT, Voita et al. or ContraPro")
    add(
        "--context-files",
        type=Path,
        nargs=2,
        metavar=("SOURCE", "TARGET"),
        help="ContraPro's context sentences",
    )
    return parser


def _score_test_set(translator: "Translator", flags: argparse.Namespace) -> dict[str, Any]:
    from mtgraph.cli.streams import output_lines
    from mtgraph.evaluation.test_sets import read_test_set, translate_in_context

    model = translator.model
    languages = model.source_lang, model.target_lang
    test = read_test_set(
        flags.source, flags.reference, languages, flags.translator, flags.documents
    )
    context = flags.context or ("own" if flags.documents else None)
    if test.document_starts is None and context in ("own", "other"):
        if context == "other":
            raise UserError(f"--context other needs documents in {flags.source}. Add --documents.")
        context = None
    model_flags.say_context(translator, context, f"{len(test.document_starts or [])} documents")
    with output_lines(flags.output or Path(os.devnull), [flags.source, *flags.reference]) as write:
        lines = translate_in_context(
            translator, test.sources, test.document_starts, context or "none"
        )
        write(lines)
    scores = metrics.score(
        lines, test.references, model.target_lang, test.document_starts, flags.tokenize
    )
    return scores | ({"references": test.names} if test.names else {})
