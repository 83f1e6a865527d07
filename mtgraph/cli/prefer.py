"""Make preferences for loss=cpo or loss=dpo: each source with its best and its worst sample."""

import argparse
import json
import logging
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from mtgraph.cli import flags as model_flags
from mtgraph.cli import outputs, parts
from mtgraph.errors import UserError
from mtgraph.evaluation.documents import LINES, mark_documents
from mtgraph.evaluation.kept import ModelFiles
from mtgraph.evaluation.test_sets import TestSet, read_test_set
from mtgraph.metrics import metric_named
from mtgraph.metrics.metric import Metric
from mtgraph.translation.mbr import score_pairs

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)
EXAMPLES = [
    "mtgraph prefer runs/news --source train.en --reference train.de -o preferences.jsonl",
    "mtgraph prefer runs/news --source monolingual.en --samples 16 -o preferences.jsonl",
]


def main(arguments: list[str]) -> None:
    flags = _parser().parse_args(arguments)
    if flags.samples < 2:
        raise UserError("A preference needs two translations. Raise --samples.")
    if outputs.is_stream(flags.output) or flags.output.suffix not in (".jsonl", ".json"):
        raise UserError(
            f"{flags.output} is no name for JSON Lines. Name a file that ends in .jsonl."
        )
    models = ModelFiles(flags.runs, flags.trust, flags.parser)
    translator = model_flags.load(flags)
    model, annotations = (
        translator.model,
        translator.annotation_files(flags.source, flags.annotations),
    )
    languages = model.source_lang, model.target_lang
    if flags.reference:
        text = read_test_set(flags.source, flags.reference, languages, None, annotations)
    else:
        alone = translator.read(flags.source, *annotations)
        text = TestSet(alone.lines, [], [], alone.document_starts)
    metric = metric_named(
        flags.metric, languages[1], [*chain(*text.references)], None, flags.device
    )
    translator = translator.without_references(text.references)
    rule = model_flags.document_rule(flags, bool(model.context) and not flags.no_context)
    mark_documents(text, rule, flags.source, flags.runs)
    rows: Any = zip(text.sources, *text.references, strict=True)
    documents = parts.as_documents(rows, None if rule == LINES else text.document_starts)
    with tqdm(total=len(text.sources), unit=" lines", disable=None, leave=False) as bar:
        make = partial(_records, translator, metric, flags)
        paths = parts.make(flags, models, documents, make, bar.update)
    if made := sum(len(parts.lines_of(path)) for path in paths):
        with outputs.output_lines(flags.output) as write:
            for path in paths:
                write(parts.lines_of(path))
    parts.remove(paths)
    if not made:
        raise UserError(
            f"{flags.source} has no source whose samples do not score alike. Give more sources, "
            "or raise --samples or --temperature."
        )
    left_out = sum(map(bool, map(str.strip, text.sources))) - made
    log.info(f"{made:,} preferences. {left_out:,} sources are left out: their samples score alike.")


def _records(
    translator: "Translator", metric: Metric, flags: argparse.Namespace, group: Any, before: int
) -> list[str]:
    """group: documents of rows, each a source and its references. `before` rows precede it."""
    rows, model, count = list(chain(*group)), translator.model, flags.samples
    options = {name: getattr(flags, name) for name in ("temperature", "top_k", "top_p", "seed")}
    sources = [[row[0] for row in document] for document in group]
    numbers = range(before + 1, before + len(rows) + 1)
    found = translator.translations(sources, numbers, sample=True, n_best=count, **options)
    samples = [[own.text for own in line.candidates] for line in chain(*found)]
    sizes = list(map(len, group))
    documents = np.repeat(before + np.cumsum(sizes) - sizes, sizes).tolist()
    records = []
    for (source, *references), texts, document in zip(rows, samples, documents, strict=True):
        if len(set(texts)) < 2:
            continue
        if references:
            streams = [[reference] * len(texts) for reference in references]
            scores = metric.sentence_scores(
                metric.statistics([source] * len(texts), texts, streams)
            )
        else:
            scores = score_pairs(metric, source, texts).mean(1)
            metric.check_finite(scores, [source] * len(texts))
        worst, *_, best = np.argsort(metric.sign * scores, kind="stable").tolist()
        if not np.isclose(scores[best], scores[worst], rtol=1e-9, atol=0):
            record = {"source": source, "chosen": texts[best], "rejected": texts[worst]}
            record |= {"reference": references[0]} if references else {}
            record |= {"chosen_score": scores[best], "rejected_score": scores[worst]}
            record |= {"source_lang": model.source_lang, "target_lang": model.target_lang}
            records.append(json.dumps(record | {"doc_id": document}, ensure_ascii=False))
    return records


def _parser() -> argparse.ArgumentParser:
    parser = model_flags.model_parser("prefer", __doc__, EXAMPLES)
    add = partial(parser.add_argument, metavar="FILE")
    add("-i", "--source", type=Path, required=True, help="in any format that `prepare` reads")
    add(
        "--reference",
        type=Path,
        action="append",
        default=[],
        help="what the samples are scored against (default: each other)",
    )
    add("-o", "--output", type=model_flags.output_file, required=True, help="in JSON Lines")
    add("--metric", default="bleu+chrf", metavar="NAME", help="default: bleu+chrf")
    add("--samples", type=model_flags.beam_size, default=8, metavar="N", help="default: 8")
    add("--temperature", type=float, metavar="T", help="below 1 is more cautious")
    likeliest = "draw from the K likeliest tokens (default: 10)"
    add("--top-k", type=model_flags.positive, default=10, metavar="K", help=likeliest)
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="another seed gives other samples (default: 1)")
    return parser
