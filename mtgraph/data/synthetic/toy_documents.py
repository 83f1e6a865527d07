"""`toy_documents`: short English and German texts that need context to translate.

Three phenomena depend on a sentence up to four back:
- pronoun: "it" is er, sie or es, by the gender of the last thing named. The source shows this.
- register: "you" is du or Sie, as it was the first time. Only the target shows this.
- synonym: a noun keeps the word that it was first given. Only the target shows this.
"""

import json
import random
from dataclasses import dataclass, replace
from itertools import product

from mtgraph.data.synthetic.toy import (
    ACCUSATIVE,
    ADJECTIVES,
    NOMINATIVE,
    THINGS,
    VERBS,
    noun_phrase,
    pick,
    sentence,
)

MAX_DISTANCE = 4
PHENOMENA = ("pronoun", "register", "synonym")

_NAMES = ["Anna", "Paul", "Maria", "Tom", "Eva", "Max"]
_PRONOUNS = {"m": "er", "f": "sie", "n": "es"}
_SYNONYMS = [
    ("doctor", ("Arzt", "Doktor")),
    ("butcher", ("Metzger", "Fleischer")),
    ("carpenter", ("Tischler", "Schreiner")),
]
# English infinitive and German stem
_ACTIONS = [("sing", "sing"), ("laugh", "lach"), ("play", "spiel"), ("come", "komm")]
_ADVERBS = [("", ""), ("today", "heute"), ("often", "oft"), ("again", "wieder")]
_SIZES = {"test": 100, "dev": 100, "train": 8000}
_PAIRS_PER_DISTANCE = 25

Line = tuple[str, str]


@dataclass(frozen=True)
class _Choices:
    """What the sentences of a document must agree on."""

    thing: tuple[str, str, str]
    formal: bool
    person: int
    synonym: int


def generate() -> dict[str, str]:
    """File names and their text. No source document occurs twice."""
    rng = random.Random(1)
    seen: set[tuple[str, ...]] = set()
    files = {}
    for split, size in _SIZES.items():
        lines: list[Line] = []
        wanted = len(seen) + size
        while len(seen) < wanted:
            document = _document(rng)
            source = tuple(english for english, _ in document)
            if source not in seen:
                seen.add(source)
                lines += [("<d>", "<d>"), *document]
        files[f"{split}.en"] = "".join(english + "\n" for english, _ in lines)
        files[f"{split}.de"] = "".join(german + "\n" for _, german in lines)
    kinds = product(PHENOMENA, range(1, MAX_DISTANCE + 1), range(_PAIRS_PER_DISTANCE))
    items = [item for kind, distance, _ in kinds for item in _twins(rng, kind, distance)]
    files["contrastive.en-de.json"] = json.dumps(items, ensure_ascii=False, indent=1)
    return files


def _choices(rng: random.Random) -> _Choices:
    person = pick(rng, range(len(_SYNONYMS)))
    return _Choices(pick(rng, THINGS), rng.random() < 0.5, person, pick(rng, (0, 1)))


def _document(rng: random.Random) -> list[Line]:
    choices, has_thing, lines = _choices(rng), False, []
    for _ in range(pick(rng, range(5, 9))):
        kind = pick(rng, ("thing", *PHENOMENA, *PHENOMENA, "filler"))
        if kind == "thing" or (kind == "pronoun" and not has_thing):
            kind, has_thing = "thing", True
            choices = replace(choices, thing=pick(rng, THINGS))
        lines.append(_line(rng, kind, choices))
    return lines


def _line(rng: random.Random, kind: str, choices: _Choices) -> Line:
    if kind == "thing":
        name, (verb, _, finite) = pick(rng, _NAMES), pick(rng, VERBS)
        if rng.random() < 0.5:
            thing, ding = noun_phrase(rng, choices.thing, NOMINATIVE)
            return sentence("here is", thing), sentence("hier ist", ding)
        thing, ding = noun_phrase(rng, choices.thing, ACCUSATIVE)
        return sentence(name, verb + "s", thing), sentence(name, finite, ding)
    if kind == "pronoun":
        english, german = pick(rng, ADJECTIVES)
        return sentence("it is", english), sentence(_PRONOUNS[choices.thing[2]], "ist", german)
    (verb, stem), (adverb, umstand) = pick(rng, _ACTIONS), pick(rng, _ADVERBS)
    if kind == "register":
        german = f"Sie {stem}en" if choices.formal else f"du {stem}st"
        return sentence("you", verb, adverb), sentence(german, umstand)
    if kind == "synonym":
        noun, words = _SYNONYMS[choices.person]
        english, german = f"the {noun}", f"der {words[choices.synonym]}"
    else:
        english = german = pick(rng, _NAMES)
    return sentence(english, verb + "s", adverb), sentence(german, stem + "t", umstand)


def _twins(rng: random.Random, phenomenon: str, distance: int) -> list[dict[str, object]]:
    """Two items that end in the same sentence and candidates, each candidate right once.

    So a model that is blind to context gets exactly half of them right.
    """
    first = _choices(rng)
    second = {
        "pronoun": replace(first, thing=pick(rng, [t for t in THINGS if t[2] != first.thing[2]])),
        "register": replace(first, formal=not first.formal),
        "synonym": replace(first, synonym=1 - first.synonym),
    }[phenomenon]
    others = ["filler", *(kind for kind in ("register", "synonym") if kind != phenomenon)]
    kinds = [
        pick(rng, others),
        "thing" if phenomenon == "pronoun" else phenomenon,
        *(pick(rng, others) for _ in range(distance - 1)),
        phenomenon,
    ]
    seed = rng.random()
    texts = []
    for choices in (first, second):
        same_draws = random.Random(seed)
        texts.append([_line(same_draws, kind, choices) for kind in kinds])
    endings = [text[-1][1] for text in texts]
    return [
        {
            "src": " _eos ".join(english for english, _ in text),
            "dst": [" _eos ".join([*(line[1] for line in text[:-1]), end]) for end in endings],
            "true_ind": index,
            "ctx_dist": distance,
            "phenomenon": phenomenon,
        }
        for index, text in enumerate(texts)
    ]
