"""The runs, models and files of translations that `compare` is given, and their outputs."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mtgraph.analysis.runs import Output, Run, read_run, run_folders
from mtgraph.config.directions import Direction, parse_directions
from mtgraph.data.formats.readers import Text, read_outputs, warn_if_tokenised
from mtgraph.data.languages import similarity
from mtgraph.errors import UserError
from mtgraph.evaluation.stored_translations import StoredTranslations
from mtgraph.evaluation.test_sets import UNKNOWN_LANGUAGE, ScoredSet
from mtgraph.model import folder as stored
from mtgraph.tokenizers.tagging import fitting_tags


@dataclass
class System:
    """A run or a model, or else `files`: one for each test set, or None where it has no output.

    name: which system it is, where the files hold several.
    """

    run: Run
    files: list[Path | None] | None = None
    name: str | None = None

    @property
    def has_model(self) -> bool:
        return self.files is None and self.run.status == "finished"

    @cached_property
    def description(self) -> dict[str, Any]:
        return stored.read_description(stored.find_model(self.run.folder))

    @property
    def pairs(self) -> list[Direction]:
        """The directions that its model was trained on, or imported for."""
        description = self.description
        own = Direction(description["source_lang"], description["target_lang"])
        return parse_directions(description.get("pairs") or []) or [own]

    def translates(self, languages: tuple[str, str]) -> bool:
        if any(is_pair(languages, pair) for pair in self.pairs):
            return True
        if not self.run.is_foreign:
            return False
        from mtgraph.tokenizers.subwords import Subwords  # Here, as few tables need it.

        # An imported model may know more directions than the one that it was imported for.
        subwords = Subwords.load(stored.find_model(self.run.folder))
        if subwords.is_prompted:
            return subwords.can_ask_for_any_language
        if subwords.task:
            tasks = parse_directions((self.description.get("origin") or {}).get("pairs", []))
            return any(is_pair(languages, pair) for pair in tasks)
        return bool(subwords.pretrained and fitting_tags(languages[1], subwords.language_tags))


def is_pair(wanted: Sequence[str | None], pair: tuple[str, str]) -> bool:
    """A language that is left out of `wanted` may be any."""
    return all(not a or a == b or similarity(a, b) for a, b in zip(wanted, pair, strict=True))


def common_languages(systems: list[System], source: str, target: str) -> tuple[str, str]:
    """A test set's languages: those given, and for each that is "", the models' own."""
    pairs = [p for s in systems if s.has_model for p in s.pairs if is_pair((source, target), p)]
    if pairs and not all(is_pair(pairs[0], pair) for pair in pairs):
        raise UserError(
            f"The models translate {', '.join(dict.fromkeys(map('-'.join, pairs)))}. Give each "
            "test set's languages with --source-lang and --target-lang."
        )
    theirs = pairs[0] if pairs else ("", "")
    return source or theirs[0], target or theirs[1]


def split_label(text: str) -> tuple[str, str]:
    """NAME=PATH as its halves. A path that exists is whole: a folder may be named graph=bpt."""
    label, is_labelled, rest = text.partition("=")
    is_path = not is_labelled or any(_exists(path) for path in (text, text.partition(",")[0]))
    return ("", text) if is_path else (label, rest)


def find_systems(arguments: Sequence[str]) -> list[System]:
    """Each system once, in the order given."""
    systems: dict[Any, System] = {}
    for label, text in map(split_label, arguments):
        path = Path(text).expanduser()
        other = Run(path, {}, "finished", {}, named_as=text, label=label)
        if text and (path.name == stored.WEIGHTS or (_exists(text) and path.is_dir())):
            runs = map(read_run, run_folders(path) if path.is_dir() else [])
            found = [replace(run, named_as=text, label=label) for run in runs]
            if not found:
                stored.find_model(path, wanted="run or model")
            for run in found or [other]:
                systems.setdefault(run.folder.resolve(), System(run))
        else:
            files = listed_files(text, "a run, a sweep, a model or a file of translations")
            for system in _systems_in(other, files):
                systems.setdefault((label, text, system.name), system)
    return list(systems.values())


def listed_files(text: str, wanted: str) -> list[Path | None]:
    """One file, or several joined by commas. An empty place is None."""
    names = [text] if _exists(text) else text.split(",")
    for name in list(filter(None, names)) or [text]:
        if not _exists(name):
            raise UserError(f"{name} does not exist. Name {wanted}.")
    return [Path(name).expanduser() if name else None for name in names]


def _systems_in(run: Run, files: list[Path | None]) -> list[System]:
    """One, unless a file holds the outputs of several, as WMT's XML may."""
    names: dict[str, Text] = {}
    for path in files:
        with suppress(UserError):  # Faults are reported once the test set's languages are known.
            if path and path.is_file() and len(found := read_outputs(path, None)) > 1:
                names |= found
    prefix = run.label or run.named_as
    systems = [System(replace(run, label=f"{prefix}:{name}"), files, name) for name in names]
    return systems or [System(run, files)]


def with_outputs(
    systems: list[System],
    sets: list[ScoredSet] | None,
    open_model: Callable[[Path], StoredTranslations],
    use_context: bool,
    anew: bool = False,
) -> list[Run]:
    """Without `sets`, runs keep their own test sets, and the other systems are put on those.

    anew: runs translate those again.
    """
    finished = (system for system in systems if system.run.status == "finished")
    wanting = [system for system in finished if sets or anew or not system.run.results]
    if sets is None:
        sets = list({test: None for system in systems for test in system.run.outputs})
        if not sets:
            return [system.run for system in systems]
    # Every refusal comes before the first translation.
    outputs = {id(system): _read_files(system, sets) for system in wanting if system.files}
    work = [(system, _sets_for(system, sets)) for system in wanting if not system.files]
    for system, own in work:
        model, reads_context = open_model(system.run.folder), bool(system.description["context"])
        context = use_context and reads_context
        outputs[id(system)] = {test: Output(model.of(test, context)) for test in own}
    return [replace(system.run, new_outputs=outputs.get(id(system))) for system in systems]


def _sets_for(system: System, sets: list[ScoredSet]) -> list[ScoredSet]:
    own = [test for test in sets if system.translates(test.languages)]
    if not own:
        theirs = ", ".join(dict.fromkeys(map(_direction, sets)))
        raise UserError(
            f"{system.run.folder} translates {', '.join(map('-'.join, system.pairs))}, and the "
            f"test sets are {theirs}. Leave it out, or check --source-lang and --target-lang."
        )
    return own


def _read_files(system: System, sets: list[ScoredSet]) -> dict[ScoredSet, Output]:
    files = system.files or []
    if len(files) != len(sets):
        names = (f"{t.name} {_direction(t)}" + " pooled" * bool(t.parts) for t in sets)
        raise UserError(
            f"{system.run.named_as} names {len(files)} file(s) for {len(sets)} test set(s): "
            f"{', '.join(names)}. Give one for each, in that order and joined by commas, as in "
            "NAME=a.de,b.de. Leave a place empty to skip its set."
        )
    outputs = {}
    for path, test in zip(files, sets, strict=True):
        if path:
            lines = test.matching(_read_output(path, system.name, test))
            if len(lines) != len(test.sources):
                raise UserError(
                    f"{path} has {len(lines)} lines, but the test set "
                    f"{test.source_file or test.name} has {len(test.sources)}. Give one "
                    "translation for each source line."
                )
            outputs[test] = Output(lines)
    return outputs


def _read_output(path: Path, name: str | None, test: ScoredSet) -> Text:
    source, target = (language or UNKNOWN_LANGUAGE for language in test.languages)
    found = read_outputs(path, target, source)
    chosen = next(iter(found)) if name is None and len(found) == 1 else name
    if chosen not in found:
        raise UserError(
            f"{path} holds {', '.join(filter(None, found)) or 'one system'} in {target}"
            f"{f', and not {name}' if name else ''}. Give each system a file of its own."
        )
    warn_if_tokenised(f"{path}:{name}" if name else path, found[chosen].lines)
    return found[chosen]


def _direction(test: ScoredSet) -> str:
    return "-".join(language or "?" for language in test.languages)


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  # Path's raise.
