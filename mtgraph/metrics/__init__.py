"""Metrics by name: sacreBLEU's, COMET, and a user's own function."""

from collections.abc import Sequence

from sacrebleu.metrics import CHRF, TER

from mtgraph.config.training import metric_problem
from mtgraph.errors import UserError
from mtgraph.metrics.comet import Comet
from mtgraph.metrics.metric import BleuAndChrf, Metric, OwnFunction, SacreMetric
from mtgraph.metrics.tokenization import bleu_metric, default_tokenizer, script_tokenizer

DEFAULT_METRICS = ("bleu", "chrf")


def metric_named(
    name: str,
    target_lang: str,
    references: Sequence[str] = (),
    tokenize: str | None = None,
    device: str | None = None,
) -> Metric:
    """`references` show the script where the language's code names none. `tokenize` is BLEU's."""
    if problem := metric_problem(name):
        raise UserError(f"{name} is not a metric. {problem}")
    if name in ("bleu", "bleu+chrf"):
        tokenize = tokenize or default_tokenizer(target_lang, references)
        bleu = SacreMetric("bleu", "BLEU", bleu_metric(tokenize))
        return bleu if name == "bleu" else BleuAndChrf(bleu, SacreMetric("chrf", "chrF", CHRF()))
    if name in ("chrf", "chrf++"):
        return SacreMetric(name, name.replace("f", "F"), CHRF(word_order=name.count("+")))
    if name == "ter":
        # By default, a Chinese or Japanese sentence would be one word.
        is_asian = script_tokenizer(target_lang, references) in ("zh", "ja-mecab")
        return SacreMetric(name, "TER", TER(normalized=is_asian, asian_support=is_asian), sign=-1)
    return Comet(name, device) if name.partition(":")[0] == "comet" else OwnFunction(name)
