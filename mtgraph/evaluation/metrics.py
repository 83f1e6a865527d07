"""sacreBLEU's BLEU and chrF of detokenised text, against the untouched references."""

from collections.abc import Sequence
from itertools import pairwise
from textwrap import indent
from typing import Any, cast

from sacrebleu.metrics import CHRF

from mtgraph.errors import UserError
from mtgraph.evaluation.significance import describe_p
from mtgraph.metrics.metric import Metric, Streams
from mtgraph.metrics.tokenization import bleu_metric, default_tokenizer


def score(
    hypotheses: Sequence[str],
    references: Streams | Sequence[str],
    target_lang: str,
    document_starts: Sequence[int] | None = None,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """With `document_starts`, also the BLEU of whole documents, each joined into one line.

    references: [references, lines], as sacreBLEU takes them, or the lines of a single reference.
    """
    is_single = not references or isinstance(references[0], str)
    streams = cast(Streams, [references] if is_single else references)
    for stream in streams:
        if len(hypotheses) != len(stream) or not stream:
            raise UserError(
                f"{len(hypotheses)} translations cannot be scored against {len(stream)} "
                "references. Give one of each for every line."
            )
    tokenize = tokenize or default_tokenizer(target_lang, streams[0])
    bleu, lowercased, chrf = bleu_metric(tokenize), bleu_metric(tokenize, lowercase=True), CHRF()
    scores = {
        "bleu": bleu.corpus_score(hypotheses, streams).score,
        "chrf": chrf.corpus_score(hypotheses, streams).score,
        "lowercased_bleu": lowercased.corpus_score(hypotheses, streams).score,
        "signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
        "sentences": len(hypotheses),
    }
    if document_starts is not None:
        whole, *wanted = (joined(lines, document_starts) for lines in (hypotheses, *streams))
        scores["document_bleu"] = bleu.corpus_score(whole, wanted).score
    return scores


def joined(lines: Sequence[str], document_starts: Sequence[int]) -> list[str]:
    """Each document as one line."""
    return [" ".join(lines[start:stop]) for start, stop in pairwise([*document_starts, len(lines)])]


def signature_key(metric: Metric) -> str:
    return "signature" if metric.name == "bleu" else f"{metric.name}_signature"


def describe(scores: dict[str, Any], metrics: Sequence[Metric]) -> str:
    lines = [f"{m.title} {scores[m.name]:{m.style}}  {scores[signature_key(m)]}" for m in metrics]
    if "document_bleu" in scores:
        lines.append(f"document BLEU {scores['document_bleu']:.2f}  {scores['signature']}")
    if (terms := scores.get("term_consistency")) and terms["pairs"]:
        theirs = ", ".join(f"{ltcr:.1f}%" for ltcr in terms["references"])
        lines.append(
            f"Term consistency {terms['ltcr']:.1f}% of {terms['pairs']} pairs (reference {theirs})"
        )
    for name, own in scores.get("against", {}).items():
        ltcr = own.get("term_consistency", {}).get("ltcr")
        tests = "; ".join(
            f"at {m.title} {own[m.name]:{m.style}}: {test['gain']:+{m.style}}, "
            + describe_p(test["p"])
            for m in metrics
            for test in [own["tests"][m.name]]
        )
        consistency = "" if ltcr is None else f". Its term consistency is {ltcr:.1f}%"
        lines.append(f"Against {name}, {tests}{consistency}")
    for name, own in (scores.get("parts", {}) | scores.get("directions", {})).items():
        lines += [name, indent(describe(own, metrics), "  ")]
    if "directions" in scores:
        lines.insert(0, f"Mean of {', '.join(scores['directions'])}")
    if "references" in scores:
        lines.append(f"References: {', '.join(scores['references'])}")
    return "\n".join(lines)
