"""Machine translation with graph Transformers."""

from collections.abc import Collection
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

__version__ = "0.1.0"
__all__ = ["load", "train"]


def train(*overrides: str) -> dict[str, Any]:
    """Train as `python -m mtgraph OVERRIDES` does, and return what results.json then holds."""
    from mtgraph.cli import library  # Here, as Hydra and torch are slow to import.

    return library.train(overrides)


def load(
    run: str | PathLike[str],
    *more_runs: str | PathLike[str],
    device: str | None = None,
    int8: bool = False,
    precision: str = "auto",
    trust: Collection[str] = (),
    parser: str | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    memory: str | PathLike[str] | None = None,
) -> "Translator":
    """Open a run folder, a checkpoint or a model folder. Several make an ensemble.

    device: by default a GPU if there is one.
    int8: multiply in 8 bits, on the CPU.
    precision: fp32, bf16 or fp16 for the search on a GPU. By default the fastest that is safe.
    trust: the `_target_` of each graph or layer from outside mtgraph that may be imported.
    parser: the spaCy pipeline for a graph that reads trees, in place of the model's own.
    source_lang, target_lang: the direction of a multilingual model. Each call may name it instead.
    memory: a translation memory, in any format of a corpus. Each call may name one instead.
    """
    from mtgraph.translation.loading import load_translator  # Here, as torch is slow to import.

    translator = load_translator([run, *more_runs], device, int8, trust, parser, precision)
    is_chosen = source_lang is not None or target_lang is not None
    translator = translator.for_languages(source_lang, target_lang) if is_chosen else translator
    return translator if memory is None else translator.with_memory(memory)
