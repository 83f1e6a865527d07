"""Which of sacreBLEU's tokenisers cuts a text into the words that BLEU counts."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from sacrebleu.metrics import BLEU
from sacrebleu.tokenizers import tokenizer_spm

from mtgraph.data.languages import is_unspaced, script_of
from mtgraph.errors import UserError

log = logging.getLogger(__name__)

TOKENIZERS = list(BLEU.TOKENIZERS)
BY_SCRIPT = {
    **dict.fromkeys(["Hans", "Hant", "Hani"], "zh"),
    **dict.fromkeys(["Jpan", "Hira", "Kana"], "ja-mecab"),
    **dict.fromkeys(["Kore", "Hang"], "ko-mecab"),
}
# By the first word of a letter's Unicode name.
BY_LETTER = {
    "CJK": "zh",
    "HIRAGANA": "ja-mecab",
    "KATAKANA": "ja-mecab",
    "HANGUL": "ko-mecab",
    **dict.fromkeys(["THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"], "char"),
}
EXTRAS = {"ja-mecab": "sacrebleu[ja]", "ko-mecab": "sacrebleu[ko]"}


def default_tokenizer(lang: str, references: Sequence[str]) -> str:
    """The `script_tokenizer`, if it is installed."""
    name = script_tokenizer(lang, references)
    return _or_characters(name) if name in EXTRAS else name


def script_tokenizer(lang: str, lines: Sequence[str]) -> str:
    """By the script that `lang` names, or else by the script that the lines are in."""
    return BY_SCRIPT.get(script_of(lang) or "") or (
        "char" if is_unspaced(lang) else _by_letters(lines)
    )


def tokenizer_in(signature: str) -> str:
    """The tokeniser that a stored score was made with. MeCab's name is followed by its version."""
    signed = dict(part.split(":", 1) for part in signature.split("|"))["tok"]
    return next((name for name in EXTRAS if signed.startswith(name)), signed)


def bleu_metric(tokenize: str, lowercase: bool = False) -> BLEU:
    tokenize = "flores101" if tokenize == "spm" else tokenize  # one tokeniser, and its old name
    try:
        # `force` only silences a warning about text that looks tokenised.
        return BLEU(tokenize=tokenize, lowercase=lowercase, force=True)
    except (RuntimeError, OSError, SystemExit):  # sacreBLEU exits on a bad certificate
        if tokenize in EXTRAS:
            remedy = f"needs a package: pip install '{EXTRAS[tokenize]}'"
        elif tokenize in tokenizer_spm.SPM_MODELS:
            url = tokenizer_spm.SPM_MODELS[tokenize]["url"]
            path = Path(tokenizer_spm.SACREBLEU_DIR, "models", Path(url).name)
            remedy = f"needs a model, which could not be downloaded. Save {url} as {path}"
        else:
            raise
        raise UserError(f"The tokeniser {tokenize} {remedy}") from None


def _by_letters(references: Sequence[str]) -> str:
    """For a code such as `jp` or `tgt`, which names no script."""
    votes: Counter[str] = Counter()
    for character, count in Counter("".join(references)).items():
        if character.isalpha():
            votes[BY_LETTER.get(unicodedata.name(character, "").split(" ")[0], "13a")] += count
    if votes["ja-mecab"] > votes["zh"] / 4:  # Japanese mixes Chinese characters with its own.
        votes["ja-mecab"] += votes.pop("zh", 0)
    return max(["13a", *votes], key=lambda name: votes[name])


@cache  # A run scores many times, and says this once.
def _or_characters(mecab: str) -> str:
    try:
        bleu_metric(mecab)
    except UserError:
        log.warning(
            f"BLEU counts characters here. Published scores mostly use sacreBLEU's default, "
            f"{mecab}, which is taken once it is installed: pip install '{EXTRAS[mecab]}'"
        )
        return "char"
    return mecab
