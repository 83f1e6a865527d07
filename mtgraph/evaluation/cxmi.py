"""CXMI (Fernandes et al. 2021): how much likelier context makes the reference translations."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from tabulate import tabulate

from mtgraph.evaluation.documents import documents_in_context, in_context
from mtgraph.evaluation.significance import (
    describe_interval,
    describe_p,
    ratio_error,
    ratio_interval,
    ratio_p,
)
from mtgraph.evaluation.test_sets import TestSet
from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)


def evaluate_cxmi(
    conditions: Mapping[str, tuple[Translator, str]], test: TestSet
) -> dict[str, Any]:
    """The first condition's gain over no context, and under "against" its gain over the rest.

    conditions: by name, a model and its context. All losses are per token of the first model.
    """
    first, (translator, _) = next(iter(conditions.items()))
    tokens, found = token_counts(translator, test), {}
    for name, (model, context) in {**conditions, "none": (translator, "none")}.items():
        log.info(f"Scoring the references: {name}.")
        found[name] = log_probs(model, test, context)

    def gain_over(name: str) -> dict[str, Any]:
        gains = found[first] - found[name]
        return {
            "cxmi": float(gains.sum() / tokens.sum()),
            "standard_error": ratio_error(gains, tokens),
            "interval": ratio_interval(gains, tokens),
            "p": ratio_p(gains, tokens),
            "cxmi_per_sentence": float(gains.mean()),
        }

    against = {name: gain_over(name) for name in found if name not in (first, "none")}
    return {
        **gain_over("none"),
        "nll": {name: float(-own.sum() / tokens.sum()) for name, own in found.items()},
        "sentences": len(tokens),
        "tokens": int(tokens.sum()),
        **({"against": against} if against else {}),
    }


def curve(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each condition's loss, and the first one's gain over it. The least context comes first."""
    tests = {"none": result, **result.get("against", {})}
    numbers = sorted(filter(str.isdecimal, result["nll"]), key=int)
    names = filter(result["nll"].__contains__, ["none", *numbers, "own", *result["nll"]])
    return {name: tests.get(name, {}) | {"loss": result["nll"][name]} for name in names}


def describe(result: dict[str, Any]) -> str:
    rows = [
        [name, *map(own.get, ("loss", "cxmi", "standard_error")), describe_p(own.get("p"))]
        for name, own in curve(result).items()
    ]
    header = ["context", "loss a token", f"gain of {next(iter(result['nll']))}", "standard error"]
    return (
        f"CXMI {result['cxmi']:.4f} nats a token (95% interval "
        f"{describe_interval(result['interval'], '.4f')}), on {result['sentences']} sentences\n\n"
        + tabulate(rows, [*header, ""], floatfmt=".4f", disable_numparse=[0])
    )


def token_counts(translator: Translator, test: TestSet) -> np.ndarray:
    """[sentences], of the first reference and its end. A blank source line is no sentence."""
    pairs = zip(test.sources, test.references[0], strict=True)
    ids = translator.model.subwords.target.encode([text for line, text in pairs if line.strip()])
    return np.array(list(map(len, ids))) + 1


def log_probs(translator: Translator, test: TestSet, context: str) -> np.ndarray:
    """[sentences], of the first reference."""
    documents = documents_in_context(test.sources, test.document_starts, context)
    sources, targets = (
        [[side[line] for line in document.lines] for document in documents]
        for side in (test.sources, test.references[0])
    )
    found = np.full(len(test.sources), np.nan)
    translator = translator.without_references(test.references)
    scored = in_context(translator, context).score_documents(sources, targets)
    for (lines, borrowed), scores in zip(documents, scored, strict=True):
        found[lines[borrowed:]] = np.array(scores[borrowed:], float)
    return found[[bool(line.strip()) for line in test.sources]]
