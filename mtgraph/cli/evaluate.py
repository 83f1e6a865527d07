"""Translate and score a test set, by default the run's own, or test a model's use of context."""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mtgraph.cli import flags as model_flags
from mtgraph.cli.flags import output_file
from mtgraph.cli.outputs import output_lines
from mtgraph.config.directions import parse_direction
from mtgraph.config.training import METRICS
from mtgraph.data.cache import default_folder
from mtgraph.errors import UserError
from mtgraph.evaluation import documents, metrics, run_sets
from mtgraph.evaluation.consistency import term_consistency
from mtgraph.evaluation.kept import Kept, ModelFiles
from mtgraph.evaluation.memories import remembering
from mtgraph.evaluation.test_sets import TestSet, read_test_set
from mtgraph.metrics import DEFAULT_METRICS, metric_named
from mtgraph.metrics.metric import Metric
from mtgraph.metrics.tokenization import TOKENIZERS, bleu_metric
from mtgraph.model import folder as stored

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

CONTEXTS = ["own", "none", "other"]
CURVE = ["1", "2", "4", "8"]

EXAMPLES = [
    "mtgraph evaluate runs/news",
    "mtgraph evaluate runs/news --source test.en --reference test.de",
    "mtgraph evaluate runs/news --source test.en --reference a.de --reference b.de --json",
    "mtgraph evaluate runs/news --source test.en --reference test.de --metrics chrf++,ter",
    "mtgraph evaluate runs/news --source wmt.xml --reference wmt.xml --translator all",
    "mtgraph evaluate runs/chats --source chats.csv --reference chats.csv --context all",
    "mtgraph evaluate runs/chats --contrastive anaphora.json --context all -o items.csv",
    "mtgraph evaluate runs/chats --contrastive anaphora.json --baseline runs/sentences",
    "mtgraph evaluate runs/chats --cxmi",
    "mtgraph evaluate runs/chats --curve --context 1,4,16 --figure curve.pdf",
    "mtgraph evaluate runs/chats --attention",
    "mtgraph evaluate runs/chats --cxmi --knock-out level1,level2",
]


class Model(NamedTuple):
    translator: "Translator"
    files: ModelFiles
    knocked_out: str = ""


def main(arguments: list[str]) -> None:
    parser = _parser()
    flags = parser.parse_args(arguments)
    _check(parser, flags)
    if flags.tokenize:
        bleu_metric(flags.tokenize)  # If it lacks a package, say so before translating.

    from mtgraph.evaluation import contrastive, cxmi

    if flags.contrastive:
        result, describe = _score_contrastive(flags), contrastive.describe
    elif flags.attention:
        from mtgraph.analysis import attention_mass

        model, context = _conditions(flags)[flags.context[0]]
        test = _read_references(model, flags)
        result = attention_mass.attention_mass(model.translator, test, context)
        describe = attention_mass.describe
    elif flags.cxmi:
        result, describe = _score_cxmi(flags), cxmi.describe
    else:
        names = flags.metrics or DEFAULT_METRICS
        shown = [metric_named(name, "en") for name in names]
        result = _score_files(flags) if flags.source else _score_own_sets(flags)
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


def contexts(text: str) -> list[str]:
    """The type of `--context`. Numbers stay text, as they are also the names of conditions."""
    found = []
    for name in comma_separated(text):
        if not name.isdecimal() and name not in (*CONTEXTS, "all"):
            raise argparse.ArgumentTypeError(
                f"{name} is no context. Use {', '.join(CONTEXTS)}, all or a number of sentences."
            )
        found += (
            CONTEXTS if name == "all" else [str(int(name) or "none") if name.isdecimal() else name]
        )
    return list(dict.fromkeys(found))


def _check(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    if bool(flags.source) != bool(flags.reference) or (flags.source and flags.contrastive):
        parser.error("give both --source and --reference, or --contrastive, or none of them")
    if flags.no_context and flags.context not in (None, ["none"]):
        parser.error(f"--no-context does not go with --context {','.join(flags.context)}")
    if flags.curve and not flags.no_context:
        flags.context = list(dict.fromkeys(["own", *(flags.context or CURVE)]))
    # The first context if the user named one, for the messages on whether it is in use.
    flags.asked = flags.context[0] if flags.context else model_flags.asked_context(flags)
    flags.context, flags.cxmi = flags.context or [flags.asked or "own"], flags.cxmi or flags.curve
    if flags.contrastive and (flags.tokenize or flags.translator or flags.cxmi or flags.memory):
        parser.error("--tokenize, --translator, --cxmi, --curve and --memory exclude --contrastive")
    if (flags.context_files or flags.losses) and not flags.contrastive:
        parser.error("--context-files and --losses go with --contrastive")
    if flags.cxmi and (flags.output or flags.tokenize or flags.asked == "none"):
        parser.error("-o, --tokenize and --context none do not go with --cxmi or --curve")
    others = flags.contrastive, flags.cxmi, flags.baseline, flags.knock_out, flags.context[1:]
    if flags.attention and any([*others, flags.output, flags.tokenize, flags.metrics]):
        parser.error("--attention goes with a test set and one --context, and with no other test")
    if flags.figure and not flags.cxmi:
        parser.error("--figure goes with --cxmi or --curve")
    if flags.metrics and (flags.contrastive or flags.cxmi):
        parser.error("--metrics does not go with --contrastive, --cxmi or --curve")
    if flags.annotations and not flags.source:
        parser.error("--annotations goes with --source")
    if flags.translator and not flags.source:
        parser.error("--translator goes with --reference")


def _parser() -> argparse.ArgumentParser:
    parser = model_flags.model_parser("evaluate", __doc__, EXAMPLES)
    parser.add_argument(
        "--context",
        type=contexts,
        metavar="own|none|other|all|N",
        help="the context of each sentence: its own, none, another document's, or the last N "
        "sentences. In a list such as own,1, the first is tested against the rest; all is "
        "own,none,other (default: own)",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="RUN", help="another model, to test this one against"
    )
    parser.add_argument(
        "--knock-out",
        type=comma_separated,
        default=[],
        metavar="TYPES",
        help="test the model against itself without each of these edge types: names as "
        "--attention shows them, numbers, or memory. A+B knocks out both at once",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=output_file,
        metavar="FILE",
        help="also write the translations, or for a contrastive set each item's scores as CSV",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    add = parser.add_argument_group(
        "a test set in place of the run's own, in any format"
    ).add_argument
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
    add(
        "--curve",
        action="store_true",
        help=f"as --cxmi, with own tested against each --context (default: {','.join(CURVE)})",
    )
    add("--figure", type=output_file, metavar="FILE", help="draw those losses: .png, .svg or .pdf")
    add(
        "--attention",
        action="store_true",
        help="on the same references as --cxmi, give each layer's attention by edge type and "
        "distance",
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


def _load(flags: argparse.Namespace, **changes: Any) -> Model:
    own = argparse.Namespace(**vars(flags) | changes)
    files, translator = ModelFiles(own.runs, own.trust, own.parser), model_flags.load(own)
    if not (own.memory or flags.contrastive):
        translator = remembering(translator, own.runs[0], flags.memory, not flags.source)
    return Model(translator, files)


def _conditions(flags: argparse.Namespace, **languages: str) -> dict[str, tuple[Model, str]]:
    """By name, a model and the context that it gets. The first is tested against the others."""
    model = _load(flags, **languages)
    conditions = {name: (model, name) for name in flags.context}
    for name in flags.knock_out:
        from mtgraph.evaluation.edge_types import knocked_out

        without = Model(knocked_out(model.translator, name), model.files, name)
        conditions[f"without {name}"] = without, flags.context[0]
    if flags.baseline:
        # It may be unable to read the memory, and then goes without.
        other = _load(flags, runs=[flags.baseline], memory=None, **languages)
        ours, theirs = (_direction(own.translator) for own in (model, other))
        if ours != theirs:
            raise UserError(f"--baseline {flags.baseline} is for {theirs}. Name one for {ours}.")
        conditions["baseline"] = other, flags.context[0]
    return conditions


def _direction(translator: "Translator") -> str:
    return f"{translator.model.source_lang}-{translator.model.target_lang}"


def _say_context(model: Model, context: str | None, found: object) -> None:
    documents.say_context(model.translator.model.context, context, found)


def kept_scores(model: Model, cache: Path, device: str | None, int8: bool = False) -> Kept:
    return Kept(cache / "scores", model.files.key(cache), model.knocked_out, device, int8)


def _score_contrastive(flags: argparse.Namespace) -> dict[str, Any]:
    from mtgraph.analysis.tables import as_sheet
    from mtgraph.evaluation.contrastive import answer, item_records, summarize
    from mtgraph.evaluation.contrastive_sets import read_items

    items = read_items(flags.contrastive, flags.context_files)
    conditions, cache = _conditions(flags), default_folder()
    _say_context(next(iter(conditions.values()))[0], flags.context[0], "the set's items")
    with (
        output_lines(flags.output or Path(os.devnull)) as write_items,
        output_lines(flags.losses or Path(os.devnull)) as write_losses,
    ):
        answers = {}
        for name, (model, context) in conditions.items():
            kept = kept_scores(model, cache, flags.device, flags.int8)
            answers[name] = answer(model.translator, items, context, kept)
        # Without a byte order mark, Excel does not read UTF-8.
        write_items(["\N{BYTE ORDER MARK}" + as_sheet(item_records(answers))])
        first = answers.pop(next(iter(answers)))
        write_losses(str(loss) for own in first for loss in own.losses)
    return summarize(first, answers)


def _score_cxmi(flags: argparse.Namespace) -> dict[str, Any]:
    from mtgraph.evaluation.cxmi import evaluate_cxmi

    if flags.figure:
        from mtgraph.analysis import context_plot, figures

        figures.format_of(flags.figure)  # If it has none, say so first.
    conditions = _conditions(flags)
    test = _read_references(conditions[flags.context[0]][0], flags)
    result = evaluate_cxmi({n: (own.translator, c) for n, (own, c) in conditions.items()}, test)
    if flags.figure:
        context_plot.draw_curve(result, flags.figure)
    return result


def _read_references(model: Model, flags: argparse.Namespace) -> TestSet:
    """The set whose references the model reads and does not write: by default, its dev set."""
    translator = model.translator
    if flags.source:
        rule = documents.ONE if flags.one_document else documents.ALWAYS
        test = _read_test_set(translator, flags, rule)
    else:
        run, is_annotated = run_sets.run_of(flags.runs[0]), bool(translator.annotator)
        test = run_sets.read_prepared(run, "dev", _direction(translator), is_annotated)
        test.document_starts = [0] if flags.one_document else test.document_starts
    needs_documents = flags.asked not in (None, "none") or not (flags.attention or flags.knock_out)
    if test.document_starts is None and needs_documents:
        name = flags.source or f"The dev set of {flags.runs[0]}"
        raise UserError(f"{name} has no documents. Give --source and --reference that have some.")
    _say_context(model, flags.context[0], test.document_starts and len(test.document_starts))
    return test


def _score_files(flags: argparse.Namespace) -> dict[str, Any]:
    conditions = _conditions(flags)
    translators = [model.translator for model, _ in conditions.values()]
    has_context = flags.context not in (["own"], ["none"])
    has_context |= any(own.model.context for own in translators)
    test = _read_test_set(translators[0], flags, model_flags.document_rule(flags, has_context))
    return _score_test_set(conditions, test, flags)


def _score_own_sets(flags: argparse.Namespace) -> dict[str, Any]:
    """In the form of the run's own results: with several directions, also their means."""
    from mtgraph.analysis.systems import is_pair
    from mtgraph.training.validation import mean_scores

    run = run_sets.run_of(flags.runs[0])
    results = run_sets.results_of(run)
    if not run_sets.test_scores(results):
        raise UserError(
            f"{flags.runs[0]} is no finished run with a test set. Give --source and --reference."
        )
    description = stored.read_description(stored.find_model(run))
    own_pair = description["source_lang"], description["target_lang"]
    pairs = {name: parse_direction(name) or own_pair for name in run_sets.test_scores(results)}
    wanted, known = (flags.source_lang, flags.target_lang), ", ".join(map("-".join, pairs.values()))
    chosen = {name: pair for name, pair in pairs.items() if is_pair(wanted, pair)}
    if not chosen or (len(chosen) > 1 and flags.output):
        raise UserError(
            f"{flags.runs[0]} has test sets for {known}. Choose one{' for -o' * bool(chosen)} with "
            "--source-lang and --target-lang."
        )
    scores = {}
    for name, (source_lang, target_lang) in chosen.items():
        conditions = _conditions(flags, source_lang=source_lang, target_lang=target_lang)
        translators = [model.translator for model, _ in conditions.values()]
        test = run_sets.read_own_set(run, results, name, may_read_corpus=True)
        if translators[0].annotator:
            test.sources = run_sets.read_prepared_test(run, results, name, annotated=True).sources
        test.document_starts = [0] if flags.one_document else test.document_starts
        scores[name] = _score_test_set(conditions, test, flags)
    if "" in scores or (len(scores) == 1 and any(wanted)):
        return scores.popitem()[1]
    figures = {
        name: {key: value for key, value in own.items() if not isinstance(value, dict)}
        for name, own in scores.items()
    }
    return mean_scores(figures) | {"directions": scores}


def _score_test_set(
    conditions: dict[str, tuple[Model, str]], test: TestSet, flags: argparse.Namespace
) -> dict[str, Any]:
    """The scores, which always have BLEU and chrF."""
    from mtgraph.evaluation.significance import paired_bootstrap

    sources, starts = test.sources, test.document_starts
    model, first_context = conditions.pop(next(iter(conditions)))
    languages = model.translator.model.source_lang, model.translator.model.target_lang
    if starts is None and flags.context not in (["own"], ["none"]):
        raise UserError(
            f"--context {','.join(flags.context)} needs documents, and the test set marks none. "
            "Put blank lines between them, or add --one-document."
        )
    if "other" in flags.context:
        documents.documents_in_context(sources, starts, "other")  # If too few, say so first.
    _say_context(model, flags.asked, starts and len(starts))
    for other, _ in conditions.values():
        other.translator.annotated(sources[:1])  # If a baseline lacks annotations, say so first.

    def translate(model: Model, context: str) -> list[str]:
        translator = model.translator.without_references(test.references)
        return documents.translate_in_context(translator, sources, starts, context)

    with output_lines(flags.output or Path(os.devnull)) as write:
        write(lines := translate(model, first_context))

    def measured(test: TestSet) -> dict[str, Metric]:
        target = languages[1], test.references[0], flags.tokenize, flags.device
        return {n: metric_named(n, *target) for n in ["bleu", *(flags.metrics or DEFAULT_METRICS)]}

    def score(lines: list[str], test: TestSet) -> tuple[dict[str, Any], dict[str, Any]]:
        scores, statistics = _scores(lines, test, languages, flags.tokenize), {}
        for name, metric in measured(test).items():
            if conditions or name not in scores:
                statistics[name] = metric.statistics(test.sources, lines, test.references)
                scores[name] = metric.score(statistics[name])
                scores[metrics.signature_key(metric)] = metric.signature(len(test.references))
        remaining = iter(lines)
        for name, part in test.parts.items():
            own = list(islice(remaining, len(part.sources)))
            scores.setdefault("parts", {})[name] = score(own, part)[0]
        return scores, statistics

    scores, statistics = score(lines, test)
    for name, (other, context) in conditions.items():
        theirs, their_statistics = score(translate(other, context), test)
        tests = {
            key: {
                "gain": scores[key] - theirs[key],
                "p": paired_bootstrap(metric, statistics[key], their_statistics[key]),
            }
            for key, metric in measured(test).items()
        }
        scores.setdefault("against", {})[name] = theirs | tests["bleu"] | {"tests": tests}
    return scores | ({"references": test.names} if test.names else {})


def _read_test_set(translator: "Translator", flags: argparse.Namespace, rule: str) -> TestSet:
    languages = translator.model.source_lang, translator.model.target_lang
    annotations = translator.annotation_files(flags.source, flags.annotations)
    test = read_test_set(flags.source, flags.reference, languages, flags.translator, annotations)
    models = [*flags.runs, *filter(None, [flags.baseline])]
    documents.mark_documents(test, rule, flags.source, models)
    return test


def _scores(
    lines: list[str], test: TestSet, languages: tuple[str, str], tokenize: str | None
) -> dict[str, Any]:
    scores = metrics.score(lines, test.references, languages[1], test.document_starts, tokenize)
    if test.document_starts is not None:
        ours, *theirs = (
            term_consistency(test.sources, text, test.document_starts, *languages)
            for text in (lines, *test.references)
        )
        scores["term_consistency"] = ours | {"references": [own["ltcr"] for own in theirs]}
    return scores
