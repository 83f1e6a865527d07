"""How many of a glossary's terms appear, and what it does to BLEU.

The glossary is drawn from all the references, and the first lines are translated. It pairs each
source word with the target word that stands in nearly the same lines, by Dice's coefficient,
if the references mostly keep to that word. Its terms are also translated as whole lines.
"""

import argparse
import re
from collections import Counter
from itertools import chain, product
from pathlib import Path

import mtgraph
from mtgraph.data.formats.lines import read_lines
from mtgraph.evaluation.metrics import score

LEAST_LINES, LEAST_DICE, LEAST_SHARE = 2, 0.7, 0.8


def words(line: str) -> list[str]:
    return sorted(set(re.findall(r"\w{4,}", line)))


def draw_glossary(sources: list[str], references: list[str]) -> dict[str, str]:
    sides = [words(line.lower()) for line in sources], list(map(words, references))
    of_source, of_target = (Counter(chain(*side)) for side in sides)
    together = Counter(pair for line in zip(*sides, strict=True) for pair in product(*line))
    dice = {(s, t): 2 * n / (of_source[s] + of_target[t]) for (s, t), n in together.items()}
    glossary: dict[str, str] = {}
    for source, target in sorted(dice, key=lambda pair: -dice[pair]):
        least = max(LEAST_LINES, LEAST_SHARE * of_source[source])
        is_sure = together[source, target] >= least and dice[source, target] >= LEAST_DICE
        if is_sure and source not in glossary and target not in glossary.values():
            glossary[source] = target
    return glossary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "run", "source", "reference":
        parser.add_argument(name, type=Path)
    parser.add_argument("--lines", type=int, default=300)
    parser.add_argument("--target-lang", help="of a multilingual model")
    parser.add_argument("-o", "--output", type=Path, help="a file for both translations")
    flags = parser.parse_args()
    sources, references = list(read_lines(flags.source)), list(read_lines(flags.reference))
    glossary = draw_glossary(sources, references)
    sources, references = sources[: flags.lines], references[: flags.lines]
    # Counted without the product's own matching.
    terms = [[glossary[word] for word in words(s.lower()) if word in glossary] for s in sources]
    wanted = sum(map(len, terms))
    print(f"{len(glossary)} entries, which apply {wanted} times in {len(sources)} lines")

    translator = mtgraph.load(flags.run, target_lang=flags.target_lang)
    outputs = {"references": references}
    for name, given in ("free", None), ("glossary", glossary):
        outputs[name] = translator.translate(sources, glossary=given)
    for name, lines in outputs.items():
        met = sum(
            bool({term, term.capitalize()} & set(words(line)))
            for line, own in zip(lines, terms, strict=True)
            for term in own
        )
        bleu = score(lines, references, translator.model.target_lang)["bleu"]
        print(f"{name}: {met} terms appear ({met / wanted:.1%}), BLEU {bleu:.2f}")
    alone = translator.translate(list(glossary), glossary=glossary)
    longer = sum(len(line.split()) > 2 for line in alone)
    print(f"as whole lines: {longer} of {len(alone)} terms gain more than a word")
    if flags.output:
        rows = zip(sources, map(" ".join, terms), *outputs.values(), strict=True)
        flags.output.write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")


if __name__ == "__main__":
    main()
