"""`toy`: English and German sentences from a small grammar.

A model must learn agreement (articles and adjectives by gender and case) and reordering (the
verb comes second, and an infinitive last).
"""

import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

# English, German, gender
ANIMATES = [
    ("dog", "Hund", "m"),
    ("teacher", "Lehrer", "m"),
    ("king", "König", "m"),
    ("cat", "Katze", "f"),
    ("woman", "Frau", "f"),
    ("mouse", "Maus", "f"),
    ("child", "Kind", "n"),
    ("horse", "Pferd", "n"),
    ("girl", "Mädchen", "n"),
]
THINGS = [
    ("table", "Tisch", "m"),
    ("ball", "Ball", "m"),
    ("key", "Schlüssel", "m"),
    ("lamp", "Lampe", "f"),
    ("flower", "Blume", "f"),
    ("cup", "Tasse", "f"),
    ("book", "Buch", "n"),
    ("house", "Haus", "n"),
    ("boat", "Boot", "n"),
]
ADJECTIVES = [
    ("small", "klein"),
    ("big", "groß"),
    ("new", "neu"),
    ("beautiful", "schön"),
    ("white", "weiß"),
    ("brown", "braun"),
]
# English and German infinitive, German third person
VERBS = [
    ("see", "sehen", "sieht"),
    ("find", "finden", "findet"),
    ("paint", "malen", "malt"),
    ("need", "brauchen", "braucht"),
    ("love", "lieben", "liebt"),
    ("buy", "kaufen", "kauft"),
]
_MODALS = [("can", "kann"), ("must", "muss"), ("will", "wird")]
_ADVERBS = [("today", "heute"), ("now", "jetzt"), ("sometimes", "manchmal")]
# English article and gender: the German article and adjective ending, nominative and accusative
_DECLENSION = {
    ("the", "m"): [("der", "e"), ("den", "en")],
    ("the", "f"): [("die", "e"), ("die", "e")],
    ("the", "n"): [("das", "e"), ("das", "e")],
    ("a", "m"): [("ein", "er"), ("einen", "en")],
    ("a", "f"): [("eine", "e"), ("eine", "e")],
    ("a", "n"): [("ein", "es"), ("ein", "es")],
}
NOMINATIVE, ACCUSATIVE = 0, 1
_SIZES = {"test": 200, "dev": 200, "train": 12_000}


def generate() -> dict[str, str]:
    """File names and their text. No sentence occurs twice, so dev and test are unseen."""
    rng = random.Random(1)
    pairs: dict[str, str] = {}
    while len(pairs) < sum(_SIZES.values()):
        english, german = _clause(rng)
        pairs[english] = german
    # Short sentences run out first, so the order of drawing is not a fair sample.
    remaining = sorted(pairs.items(), key=lambda _: rng.random())
    files = {}
    for split, size in _SIZES.items():
        chosen, remaining = remaining[:size], remaining[size:]
        files[f"{split}.en"] = "".join(english + "\n" for english, _ in chosen)
        files[f"{split}.de"] = "".join(german + "\n" for _, german in chosen)
    return files


def pick(rng: random.Random, choices: Sequence[T]) -> T:
    """Unlike `choice`, `random` is promised to give the same numbers in every Python."""
    return choices[int(rng.random() * len(choices))]


def sentence(*words: str) -> str:
    text = " ".join(word for word in words if word)
    return text[0].upper() + text[1:] + "."


def noun_phrase(rng: random.Random, noun: tuple[str, str, str], case: int) -> tuple[str, str]:
    english, german, gender = noun
    article = pick(rng, ["the", "a"])
    german_article, ending = _DECLENSION[article, gender][case]
    if rng.random() < 0.5:
        adjective, stem = pick(rng, ADJECTIVES)
        english, german = f"{adjective} {english}", f"{stem}{ending} {german}"
    return f"{article} {english}", f"{german_article} {german}"


def _clause(rng: random.Random) -> tuple[str, str]:
    subject, subjekt = noun_phrase(rng, pick(rng, ANIMATES), NOMINATIVE)
    thing, objekt = noun_phrase(rng, pick(rng, ANIMATES + THINGS), ACCUSATIVE)
    verb, infinitive, finite = pick(rng, VERBS)
    if rng.random() < 0.4:
        modal, finite = pick(rng, _MODALS)
        verb = f"{modal} {verb}"
    else:
        verb, infinitive = verb + "s", ""
    adverb, fronted = pick(rng, _ADVERBS) if rng.random() < 0.4 else ("", "")
    opening = (fronted, finite, subjekt) if fronted else (subjekt, finite)
    return sentence(adverb, subject, verb, thing), sentence(*opening, objekt, infinitive)
