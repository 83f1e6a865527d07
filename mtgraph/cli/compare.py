"""Make a table of systems: what differs, the scores, and whether a difference is significant."""

import argparse
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

import mtgraph
from mtgraph.cli import outputs
from mtgraph.cli.evaluate import (
    CONTEXTS,
    Model,
    add_context_files,
    add_metrics,
    comma_separated,
    kept_scores,
)
from mtgraph.cli.flags import (
    Parser,
    add_documents,
    add_memory,
    add_trust,
    beam_size,
    document_rule,
    output_file,
)
from mtgraph.errors import UserError
from mtgraph.evaluation.kept import ModelFiles

if TYPE_CHECKING:
    from mtgraph.analysis.runs import Run
    from mtgraph.analysis.systems import System
    from mtgraph.evaluation.contrastive_sets import Item
    from mtgraph.evaluation.stored_translations import StoredTranslations
    from mtgraph.evaluation.test_sets import ScoredSet
    from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)

MOST_NAMED = 8
EXAMPLES = [
    "mtgraph compare runs/dense runs/bpt",
    "mtgraph compare runs/graphs --baseline graph=dense --format latex --html graphs.html",
    "mtgraph compare runs/bpt models/t5 theirs.de --source test.en --reference test.de",
    "mtgraph compare Ours=runs/bpt Theirs=14.de,16.de -t wmt14 -t wmt16 --metrics bleu,chrf++,ter",
    "mtgraph compare runs/sentences runs/documents --contrastive anaphora.json --context all",
    "mtgraph compare runs/documents --contrastive anaphora.json --scores Theirs=losses.txt",
    "mtgraph compare runs/sentences runs/documents --cxmi --figures plots",
]
# A test set as it was typed: its source and references, or the name of one of sacreBLEU's and none.
Typed = tuple[str, list[str]]


def main(arguments: list[str]) -> None:
    parser = _parser()
    flags = parser.parse_args(arguments)
    typed = _typed_sets(parser, flags.sets)
    _check(parser, flags, len(typed))

    from mtgraph.analysis import tables as formats
    from mtgraph.analysis.columns import check_columns
    from mtgraph.analysis.compare import compare
    from mtgraph.analysis.latex import as_latex
    from mtgraph.analysis.systems import find_systems, split_label
    from mtgraph.data.cache import default_folder
    from mtgraph.metrics import DEFAULT_METRICS, metric_named

    for name in flags.metrics or []:  # If one cannot be had, say so before translating.
        metric_named(name, "en")
    systems, cache = find_systems(flags.systems), default_folder()
    if flags.memory and not any(system.has_model for system in systems):
        raise UserError("No system is a model, so none can read --memory. Leave it out.")
    # These arguments are more than paths, so the parser has not seen them.
    inputs = [Path(name) for text, files in typed for name in (split_label(text)[1], *files)]
    inputs += [path for system in systems for path in system.files or [system.run.folder] if path]
    inputs += [path for text in flags.scores for path in _score_files(text) if path]
    outputs.check(inputs, flags.outputs)
    if flags.figures:  # If it cannot be made, say so before translating.
        flags.figures.mkdir(parents=True, exist_ok=True)
    with outputs.output_lines(flags.html or Path(os.devnull)) as write:
        sets = _read_contrastive(flags)
        scored = [_scored_elsewhere(text, sets) for text in flags.scores]
        runs = _translated(systems, typed, flags, cache)
        if flags.cxmi:
            runs = _with_cxmi(runs, systems, flags, cache)
        if sets:
            runs = _with_hits(runs, [s for s in systems if s.has_model], sets, flags, cache)
        for other in scored:  # It joins the translations that have its name.
            names = [run.is_foreign and not run.hits and run.label for run in runs]
            if other.label and other.label in names:
                n = names.index(other.label)
                runs[n] = replace(runs[n], hits=other.hits)
            else:
                runs.append(other)
        metrics = flags.metrics or DEFAULT_METRICS
        tables = compare(runs, flags.baseline, metrics, cache, flags.device)
        check_columns(tables, flags.columns or [])
        show = as_latex if flags.format == "latex" else getattr(formats, f"as_{flags.format}")
        print(show(tables, flags.columns))
        for note in _never_started(systems):
            if flags.format == "text":
                print(f"\n{note}")
            else:
                log.warning(note)
        if flags.html:
            from mtgraph.analysis.page import as_html

            write([as_html(tables, flags.columns, flags.frequencies)])
    if flags.figures:
        from mtgraph.analysis.plots import save_plots

        count = save_plots(tables, flags.frequencies, flags.figures, flags.figure_format or "pdf")
        log.info(f"Wrote {count} figure(s) to {flags.figures}.")


def _never_started(systems: list["System"]) -> Iterator[str]:
    """A note on each sweep whose command has more jobs than have left a run."""
    started = {system.run.folder.resolve() for system in systems}
    named = {Path(s.run.named_as).expanduser().resolve() for s in systems if not s.files}
    for sweep in dict.fromkeys(system.run.folder.parent for system in systems):
        path, place = sweep / "multirun.yaml", sweep.resolve()
        if not path.is_file() or not any(map(place.is_relative_to, named)):
            continue
        from mtgraph.cli.hydra.compose import expand  # Here, as Hydra is slow to import.

        try:
            state = yaml.safe_load(path.read_bytes())["hydra"]
            is_grid = state["sweeper"]["_target_"].endswith("BasicSweeper")
            is_numbered = state["sweep"]["subdir"] == "${hydra.job.num}"
            jobs = expand(state["overrides"]["task"]) if is_grid and is_numbered else []
        except (yaml.YAMLError, KeyError, TypeError):
            raise UserError(f"{path} is damaged. Restore it, or delete it.") from None
        shared = set.intersection(*map(set, jobs)) if jobs else set()
        missing = [
            f"{number} ({' '.join(o for o in job if o not in shared)})"
            for number, job in enumerate(jobs)
            if (place / str(number)).resolve() not in started
        ]
        if missing:
            more = f" and {len(missing) - MOST_NAMED} more" * (len(missing) > MOST_NAMED)
            yield (
                f"{len(missing)} of the {len(jobs)} jobs of {sweep} never started: "
                f"{', '.join(missing[:MOST_NAMED])}{more}. The sweep's command runs them."
            )


def _parser() -> argparse.ArgumentParser:
    parser = Parser("compare", __doc__, EXAMPLES)
    add = parser.add_argument
    add(
        "systems",
        nargs="*",
        metavar="[NAME=]SYSTEM",
        help="a run, a folder of runs, a model, or a file of translations for each test set, "
        "joined by commas",
    )
    add("--baseline", metavar="SYSTEM|KEY=VALUE", help="what to test against (default: the first)")
    add_metrics(add)
    add = parser.add_argument_group("the table").add_argument
    add(
        "--format",
        choices=["text", "markdown", "csv", "latex"],
        default="text",
        help="default: text",
    )
    add("--columns", type=comma_separated, metavar="NAMES", help="such as graph,bleu,p,parameters")
    add("--cxmi", action="store_true", help="add how much likelier context makes the references")
    add(
        "--html",
        type=output_file,
        metavar="FILE",
        help="also write a page that shows where they differ",
    )
    add("--figures", type=Path, metavar="DIR", help="also write that page's plots as files")
    add("--figure-format", choices=["pdf", "svg", "png"], help="default: pdf")
    add(
        "--frequencies",
        type=Path,
        metavar="FILE",
        help="the text in which the page counts words, such as the training targets (default: the "
        "reference)",
    )
    add = parser.add_argument_group("test sets, in place of the runs' own").add_argument
    for names, metavar, text in [
        (["--source"], "[NAME=]FILE", "the sentences to translate; repeat it for several sets"),
        (["--reference"], "FILE", "the translations of the --source before it; may be repeated"),
        (["--test-set", "-t"], "NAME", "one of sacreBLEU's, such as wmt14; may be repeated"),
    ]:
        tagged = partial(lambda flag, value: (flag, value), names[0])
        add(
            *names,
            dest="sets",
            action="append",
            type=tagged,
            default=[],
            metavar=metavar,
            help=text,
        )
    for side in ("source", "target"):
        add(
            f"--{side}-lang",
            action="append",
            default=[],
            metavar="CODE",
            help="once, or once for each test set (default: the models')",
        )
    add("--translator", metavar="NAMES", help="which of a file's references to use: B, A,C or all")
    add("--beam", type=beam_size, metavar="N", help="beam size (default: each model's)")
    add("--length-penalty", type=float, metavar="ALPHA", help="higher gives longer translations")
    add_memory(parser)
    add_documents(parser)
    add = parser.add_argument_group("contrastive sets").add_argument
    add(
        "--contrastive",
        type=Path,
        action="append",
        metavar="FILE",
        help="score each finished run on this set; repeat it for several",
    )
    add_context_files(add)
    add(
        "--scores",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="another system's loss or log-probability for each candidate, one a line; a file for "
        "each set, joined by commas",
    )
    add("--context", choices=["own", "all"], help="all adds columns for none and for another's")
    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--parser", metavar="NAME", help="the spaCy pipeline, for graphs that read trees")
    add_trust(parser)
    return parser


def _check(parser: argparse.ArgumentParser, flags: argparse.Namespace, sets: int) -> None:
    if not (flags.systems or flags.scores):
        parser.error("name a run, a sweep, a model or a file of translations")
    if (flags.context or flags.scores) and not flags.contrastive:
        parser.error("--context and --scores go with --contrastive")
    if flags.figure_format and not flags.figures:
        parser.error("--figure-format goes with --figures")
    flags.cxmi |= "cxmi" in map(str.casefold, flags.columns or [])
    if flags.context_files and len(flags.contrastive or []) != 1:
        parser.error("--context-files goes with exactly one --contrastive")
    if flags.frequencies and not (flags.html or flags.figures):
        parser.error("--frequencies goes with --html or --figures")
    of_sets = "translator tokenize documents one-document no-context beam length-penalty"
    of_sets += "" if flags.contrastive else " source-lang target-lang"
    for flag in [] if sets else of_sets.split():
        name = flag.replace("-", "_")
        if getattr(flags, name) != parser.get_default(name):
            parser.error(f"--{flag} goes with --source or --test-set")
    if {len(flags.source_lang), len(flags.target_lang)} - {0, 1, sets}:
        parser.error("give --source-lang and --target-lang once, or once for each test set")


def _typed_sets(parser: argparse.ArgumentParser, given: list[tuple[str, str]]) -> list[Typed]:
    """A source has the references that follow it, or else the n-th has the n-th."""
    order = "".join(flag[2] for flag, _ in given if flag != "--test-set")
    references = [value for flag, value in given if flag == "--reference"]
    if re.fullmatch("(sr+)*", order):
        counts = [len(own) for own in order.split("s")[1:]]
    elif order.count("s") == 1 and references:
        counts = [len(references)]
    elif re.fullmatch("s+r+|(rs)+", order) and 2 * len(references) == len(order):
        counts = [1] * len(references)
    else:
        parser.error("give each --source with its --reference after it")
    remaining = iter(references)
    return [
        (value, list(islice(remaining, counts.pop(0))) if flag == "--source" else [])
        for flag, value in given
        if flag != "--reference"
    ]


def _read_sets(
    typed: list[Typed], systems: list["System"], flags: argparse.Namespace
) -> list["ScoredSet"]:
    from mtgraph.analysis.systems import common_languages, split_label
    from mtgraph.evaluation.documents import mark_documents
    from mtgraph.evaluation.named_sets import read_named_set
    from mtgraph.evaluation.test_sets import UNKNOWN_LANGUAGE, ScoredSet, read_test_set
    from mtgraph.metrics.tokenization import bleu_metric, default_tokenizer

    sets: list[ScoredSet] = []
    models = [system for system in systems if system.has_model]
    rule = document_rule(flags, any(system.description["context"] for system in models))
    wanted = (cycle(codes or [""]) for codes in (flags.source_lang, flags.target_lang))
    for (text, references), name, *codes in zip(typed, _names(typed), *wanted, strict=False):
        source_lang, target_lang = languages = common_languages(systems, *codes)
        source = Path(split_label(text)[1]).expanduser() if references else None
        if source:
            known = source_lang or UNKNOWN_LANGUAGE, target_lang or UNKNOWN_LANGUAGE
            files = list(map(Path, references))
            test = read_test_set(source, files, known, flags.translator)
            mark_documents(test, rule, source, [system.run.folder for system in models])
        else:
            test = read_named_set(text, languages)
            test.document_starts = [0] if flags.one_document else test.document_starts
        tokenize = flags.tokenize or default_tokenizer(target_lang, test.references[0])
        bleu_metric(tokenize)  # If it lacks a package, say so before translating.
        lines = tuple(test.sources), tuple(map(tuple, test.references))
        own = ScoredSet(*lines, tokenize, name, languages, test.document_starts)
        if own in sets:
            raise UserError(f"The test set {text} is given twice. Keep one.")
        sets.append(replace(own, source_file=source, left_out=test.left_out))
    return sets


def _names(typed: list[Typed]) -> list[str]:
    """A set's NAME as given, or else its source's if that tells it apart, or its reference's."""
    from mtgraph.analysis.systems import split_label

    stems = [Path(text).name.removesuffix(".gz").rsplit(".", 1)[0] for text, _ in typed]
    return [
        split_label(text)[0] or (stem if stems.count(stem) == 1 else references[0])
        if references
        else text
        for (text, references), stem in zip(typed, stems, strict=True)
    ]


def _translated(
    systems: list["System"], typed: list[Typed], flags: argparse.Namespace, cache: Path
) -> list["Run"]:
    from mtgraph.analysis.systems import with_outputs

    given = {"beam": flags.beam, "length_penalty": flags.length_penalty}
    search = {key: value for key, value in given.items() if value is not None}
    translations = partial(_stored, flags, cache, **search)
    sets = _read_sets(typed, systems, flags) if typed else None
    runs = with_outputs(systems, sets, translations, not flags.no_context, anew=bool(flags.memory))
    for system, run in zip(systems, runs, strict=True):
        if run.is_foreign and not run.outputs and not (flags.contrastive and system.has_model):
            raise UserError(
                f"{run.named_as} has no test set of its own. Give --source and --reference, or "
                "--test-set."
            )
    changed = {f"decoding.{key}": value for key, value in search.items()}
    return [replace(run, settings=run.settings and run.settings | changed) for run in runs]


def _with_cxmi(
    runs: list["Run"], systems: list["System"], flags: argparse.Namespace, cache: Path
) -> list["Run"]:
    """The runs, with each model's CXMI on those of its test sets that have documents."""
    marked = {test: test for run in runs for test in run.outputs if test.document_starts}
    if not marked:
        log.warning("There is no CXMI, as no test set has documents. See --documents.")
    found = []
    for system, run in zip(systems, runs, strict=True):
        if system.has_model:
            model, outputs = _stored(flags, cache, run.folder), dict(run.outputs)
            for test in outputs.keys() & marked:
                cxmi = model.cxmi(marked[test]) if system.description["context"] else 0.0
                outputs[test] = outputs[test]._replace(cxmi=cxmi)
            run = replace(run, new_outputs=outputs)
        found.append(run)
    return found


def _stored(
    flags: argparse.Namespace, cache: Path, path: Path, **search: Any
) -> "StoredTranslations":
    from mtgraph.evaluation.stored_translations import StoredTranslations

    files, load = ModelFiles([path], flags.trust, flags.parser), partial(_load, flags, path)
    settings = [search, flags.device], cache, flags.memory, not flags.sets
    return StoredTranslations(files, partial(load, **search), *settings)


def _load(flags: argparse.Namespace, path: Path, **search: Any) -> "Translator":
    translator = mtgraph.load(path, device=flags.device, trust=flags.trust, parser=flags.parser)
    translator.model.decoding = replace(translator.model.decoding, **search)
    return translator


def _read_contrastive(flags: argparse.Namespace) -> dict[str, list["Item"]]:
    """By their columns' names. A file's whole name cannot be mistaken for another column's."""
    from mtgraph.evaluation.contrastive_sets import read_items

    paths = flags.contrastive or []
    names = [path.name for path in paths]
    titles = {path: path.name if names.count(path.name) == 1 else str(path) for path in paths}
    return {title: read_items(path, flags.context_files) for path, title in titles.items()}


def _score_files(text: str) -> list[Path | None]:
    from mtgraph.analysis.systems import listed_files, split_label

    return listed_files(split_label(text)[1], "a file of scores")


def _scored_elsewhere(text: str, sets: dict[str, list["Item"]]) -> "Run":
    """The system of one `--scores`."""
    from mtgraph.analysis.runs import Run
    from mtgraph.analysis.systems import split_label
    from mtgraph.evaluation.contrastive_sets import read_hits

    (label, names), files = split_label(text), _score_files(text)
    if len(files) != len(sets):
        raise UserError(
            f"--scores {text} names {len(files)} file(s) for {', '.join(sets)}. Give one for each, "
            "joined by commas. Leave a place empty to skip its set."
        )
    paired = zip(files, sets.items(), strict=True)
    hits = {name: read_hits(path, items) for path, (name, items) in paired if path}
    return Run(Path(names), {}, "finished", {}, hits, named_as=names, label=label)


def _with_hits(
    runs: list["Run"],
    models: list["System"],
    sets: dict[str, list["Item"]],
    flags: argparse.Namespace,
    cache: Path,
) -> list["Run"]:
    """The runs, of which the `models` are scored on the contrastive sets."""
    from mtgraph.analysis.compare import CONTEXT_SUFFIXES
    from mtgraph.analysis.systems import common_languages
    from mtgraph.evaluation.contrastive import answer

    given = flags.source_lang, flags.target_lang
    languages = common_languages(models, *(codes[0] if codes else "" for codes in given))
    if others := [system for system in models if not system.translates(languages)]:
        raise UserError(
            f"A contrastive set is for one language pair, and {others[0].run.folder} does not "
            f"translate {'-'.join(languages)}. Name only the runs of its pair."
        )
    hits: dict[Path, dict[str, list[bool]]] = {run.folder: {} for run in runs}
    for run in (system.run for system in models):
        log.info("Testing %s.", run.folder)
        files = ModelFiles([run.folder], flags.trust, flags.parser)
        translator = _load(flags, run.folder).for_languages(*languages)
        kept = kept_scores(Model(translator, files), cache, flags.device)
        for name, items in sets.items():
            for context in CONTEXTS if flags.context == "all" else ["own"]:
                answers = answer(translator, items, context, kept)
                hits[run.folder][name + CONTEXT_SUFFIXES[context]] = [a.is_correct for a in answers]
    return [replace(run, hits=hits[run.folder]) for run in runs]
