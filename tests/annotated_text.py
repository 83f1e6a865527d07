"""Small CoNLL-U and edge files, and arcs read back as words."""

import json
import random

import numpy as np

WORDS = [
    "The",
    "dog",
    "ﬁnds",
    "☃",
    "☃☃x",
    "été",
    "猫",
    "한",
    "한",
    "a\u200bb",
    "\u200b",
    "…",
    "´",
    "½",
    "\x00",
    "▁",
    "“so”",
    "</s>",
]


def tree(words, text=None, comments=()):
    """`words` is like "Dogs/2/nsubj bark/0/root". A ~ after a form stands for SpaceAfter=No."""
    lines = [f"# {comment}" for comment in [*comments, *[f"text = {text}"] * bool(text)]]
    number = 0
    for word in words.split():
        form, head, label = word.split("/")
        is_word = head.isdigit() or head == "_"
        number += is_word
        name, head = (number, head) if is_word else (head, "_")  # 1-2 or 1.1, in place of a head
        misc = "SpaceAfter=No" if form.endswith("~") else "_"
        lines.append(f"{name}\t{form.rstrip('~')}\t_\t_\t_\t_\t{head}\t{label}\t_\t{misc}")
    return "\n".join(lines) + "\n\n"


def chain_tree(line, comments=()):
    """Each word hangs on the one before it."""
    words = [f"{word}/{n}/{'dep' if n else 'root'}" for n, word in enumerate(line.split())]
    return tree(" ".join(words), line, comments)


def edge(head, dependent, label="coref"):
    """Each end is a line, a start and a text."""
    ends = [dict(zip(["line", "start", "text"], end, strict=True)) for end in (head, dependent)]
    return json.dumps({"head": ends[0], "dependent": ends[1], "label": label}) + "\n"


def linked(line):
    return [(line[a.head_start : a.head_stop], line[a.start : a.stop], a.label) for a in line.arcs]


def spelt(arcs, ids, tokenizer):
    """Arcs in token positions, with each end decoded from its tokens."""

    def words(spans):
        return [text.strip() for text in tokenizer.decode([ids[a:b] for a, b in spans])]

    return list(zip(words(arcs.heads), words(arcs.dependents), arcs.labels, strict=True))


def assert_words_have_their_tokens(tokenizer, encode, offsets_of):
    """Where spaces part the words, a word's tokens are those that it has by itself."""
    draw = random.Random(0)
    for _ in range(60):
        words = [*draw.choices(WORDS, k=4), "dog"]
        line = " " * draw.randrange(2) + " ".join(["A", *words])
        ids = encode(line)
        offsets = offsets_of(line, ids)
        assert offsets.shape == (len(ids), 2) and (np.diff(offsets, axis=0) >= 0).all()
        start = line.index("A") + 2
        for word in words:
            own = np.array(ids)[(offsets[:, 1] > start) & (offsets[:, 0] < start + len(word))]
            alone = encode("A " + word)[len(encode("A")) :]
            texts = ["".join(tokenizer.pieces(part)).replace("▁", "") for part in (own, alone)]
            assert texts[0] == texts[1] or not tokenizer.normalize(word).strip(), (line, word)
            start += len(word) + 1
