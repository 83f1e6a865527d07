"""CXMI (Fernandes et al. 2021): how much likelier context makes the reference translations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mtgraph.evaluation.documents import documents_in_context
from mtgraph.evaluation.significance import describe_interval, ratio_interval
from mtgraph.evaluation.test_sets import TestSet
from mtgraph.translation.translator import Translator


def evaluate_cxmi(translator: Translator, test: TestSet, contexts: Sequence[str]) -> dict[str, Any]:
    """The gain of the first of `contexts` over none, and under "against" its gain over the rest."""
    lines = [n for n, line in enumerate(test.sources) if line.strip()]
    references = translator.model.subwords.target.encode([test.references[0][n] for n in lines])
    tokens = np.array([len(ids) + 1 for ids in references])  # The end token is scored too.
    log_probs = {
        context: _log_probs(translator, test, context)[lines]
        for context in dict.fromkeys([*contexts, "none"])
    }

    def gain_over(context: str) -> dict[str, Any]:
        gains = log_probs[contexts[0]] - log_probs[context]
        return {
            "cxmi": float(gains.sum() / tokens.sum()),
            "interval": ratio_interval(gains, tokens),
            "cxmi_per_sentence": float(gains.mean()),
        }

    against = {context: gain_over(context) for context in contexts[1:] if context != "none"}
    return {
        **gain_over("none"),
        "nll": {context: float(-own.sum() / tokens.sum()) for context, own in log_probs.items()},
        "sentences": len(lines),
        "tokens": int(tokens.sum()),
        **({"against": against} if against else {}),
    }


def describe(result: dict[str, Any]) -> str:
    def gain(own: dict[str, Any]) -> str:
        interval = describe_interval(own["interval"], ".4f")
        return f"{own['cxmi']:.4f} nats a token (95% interval {interval})"

    losses = ", ".join(f"{name} {nll:.4f}" for name, nll in result["nll"].items())
    return "\n".join(
        [
            f"CXMI {gain(result)}, on {result['sentences']} sentences",
            *(f"Against {name}: {gain(own)}" for name, own in result.get("against", {}).items()),
            f"Loss a token, by context: {losses}",
        ]
    )


def _log_probs(translator: Translator, test: TestSet, context: str) -> np.ndarray:
    """[lines], of the first reference. A blank source line has NaN."""
    documents = documents_in_context(test.sources, test.document_starts, context)
    sources, targets = (
        [[side[line] for line in document.lines] for document in documents]
        for side in (test.sources, test.references[0])
    )
    found = np.full(len(test.sources), np.nan)
    scored = translator.score_documents(sources, targets)
    for (lines, borrowed), scores in zip(documents, scored, strict=True):
        found[lines[borrowed:]] = np.array(scores[borrowed:], float)
    return found
