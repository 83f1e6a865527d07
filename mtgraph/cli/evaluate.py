"""Score a model on a test set or a contrastive set."""

import argparse
import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgraph.cli import flags as model_flags
from mtgraph.errors import UserError

if TYPE_CHECKING:
    from mtgraph.decoding.translator import Translator

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = _parser()
    flags = parser.parse_intermixed_args(arguments)
    if [bool(flags.source), bool(flags.reference)] != [not flags.contrastive] * 2:
        parser.error("give both --source and --reference, or --contrastive alone")
    if flags.output if flags.contrastive else flags.context_files:
        parser.error("-o goes with --source, and --context-files with --contrastive")
    translator = model_flags.load(flags)

    from mtgraph.evaluation import contrastive
    from mtgraph.evaluation import metrics as scores

    if flags.contrastive:
        result = contrastive.evaluate_contrastive(
            translator, flags.contrastive, flags.context, flags.context_files
        )
        text = contrastive.describe(result)
    else:
        result = _score_test_set(translator, flags)
        text = scores.describe(result)
    print(json.dumps(result, indent=2) if flags.json else text)


def _parser() -> argparse.ArgumentParser:
    parser = model_flags.model_parser("evaluate", __doc__)
    add = parser.add_argument
    add("--source", type=Path, metavar="FILE")
    add("--reference", type=Path, metavar="FILE")
    add("--tokenize", choices=["13a", "intl", "zh", "char", "none"], help="sacreBLEU's tokeniser")
    add("-o", "--output", type=Path, metavar="FILE", help="also write the translations")
    add("--contrastive", type=Path, metavar="FILE", help="DiscEvalMT, Voita et al. or ContraPro")
    add(
        "--context-files",
        type=Path,
        nargs=2,
        metavar=("SOURCE", "TARGET"),
        help="ContraPro's context sentences",
    )
    add(
        "--context",
        choices=["own", "none", "other"],
        default="own",
        help="give each sentence its own document's context, none, or another document's",
    )
    add("--json", action="store_true", help="print the scores as JSON")
    return parser


def _score_test_set(translator: "Translator", flags: argparse.Namespace) -> dict[str, Any]:
    from mtgraph.cli.streams import output_lines
    from mtgraph.evaluation.metrics import score
    from mtgraph.evaluation.test_sets import read_test_set, translate_in_context

    model = translator.model
    sources, references, starts = read_test_set(
        flags.source, flags.reference, model.source_lang, model.target_lang, flags.documents
    )
    if starts is None and flags.context == "other":
        raise UserError(f"--context other needs documents in {flags.source}. Add --documents.")
    if starts is None and model.context and flags.context == "own":
        log.warning("Each line is translated alone. To give this model context, add --documents.")
    with output_lines(flags.output or Path(os.devnull), [flags.source, flags.reference]) as write:
        hypotheses = translate_in_context(translator, sources, starts, flags.context)
        write(hypotheses)
    return score(hypotheses, references, model.target_lang, starts, flags.tokenize)
