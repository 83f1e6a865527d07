"""sacreBLEU's BLEU and chrF of detokenised text, against the untouched reference."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from mtgraph.data.languages import code_of, is_unspaced
from mtgraph.errors import UserError


def score(
    hypotheses: Sequence[str],
    references: Sequence[str],
    target_lang: str,
    document_starts: Sequence[int] | None = None,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """With `document_starts`, also the BLEU of whole documents, each joined into one line."""
    if len(hypotheses) != len(references) or not references:
        raise UserError(
            f"{len(hypotheses)} translations cannot be scored against {len(references)} "
            "references. Give one of each for every line."
        )
    bleu, chrf = bleu_metric(target_lang, tokenize), CHRF()
    lowercased = bleu_metric(target_lang, tokenize, lowercase=True)
    scores = {
        "bleu": bleu.corpus_score(hypotheses, [references]).score,
        "chrf": chrf.corpus_score(hypotheses, [references]).score,
        "lowercased_bleu": lowercased.corpus_score(hypotheses, [references]).score,
        "signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
        "sentences": len(references),
    }
    if document_starts is not None:
        spans = list(pairwise([*document_starts, len(references)]))
        joined = [[" ".join(side[a:b]) for a, b in spans] for side in (hypotheses, references)]
        scores["document_bleu"] = bleu.corpus_score(joined[0], [joined[1]]).score
    return scores


def bleu_metric(target_lang: str, tokenize: str | None = None, lowercase: bool = False) -> BLEU:
    # sacreBLEU's default finds no words in unspaced text, and its Japanese tokeniser needs MeCab.
    is_chinese = code_of(target_lang) in ("zh", "yue")
    usual = "zh" if is_chinese else "char" if is_unspaced(target_lang) else "13a"
    # `force` only silences a warning about text that looks tokenised.
    return BLEU(tokenize=tokenize or usual, lowercase=lowercase, force=True)


def describe(scores: dict[str, Any]) -> str:
    lines = [
        f"BLEU {scores['bleu']:.2f}  {scores['signature']}",
        f"chrF {scores['chrf']:.2f}  {scores['chrf_signature']}",
    ]
    if "document_bleu" in scores:
        lines.append(f"document BLEU {scores['document_bleu']:.2f}  {scores['signature']}")
    return "\n".join(lines)
