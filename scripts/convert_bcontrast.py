#!/usr/bin/env python3
"""Turn BConTrasT's chats into an English-German corpus with each chat as a document.

    mtgraph-convert-bcontrast BCONTRAST_DIR OUTPUT_DIR
    python -m mtgraph dataset=custom dataset.path=OUTPUT_DIR dataset.context=64

BConTrasT (Farajian, Lopes, Martins, Maruf and Haffari 2020) stores each turn in the direction it
was translated: from English for the agent, from German for the customer.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from mtgraph import storage
from mtgraph.data.formats.lines import read_chunks
from mtgraph.errors import UserError

FILES = {"train": "train.json", "dev": "dev.json", "test": "test1_corpus-with_gold_references.json"}
SIDES = {"agent": ("source", "target"), "customer": ("target", "source")}


def records(path: Path) -> Iterator[dict[str, str]]:
    try:
        for chat, turns in json.loads("".join(read_chunks(path))).items():
            for turn in turns:
                english, german = (turn[key] for key in SIDES[turn["speaker"]])
                yield {"document": chat, "en": english, "de": german}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a BConTrasT file with references: {error!r}") from error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help=f"folder with {', '.join(FILES.values())}")
    parser.add_argument("output", type=Path, help="folder for train, dev and test.jsonl")
    flags = parser.parse_args()
    try:
        splits = {split: list(records(flags.source / name)) for split, name in FILES.items()}
        flags.output.mkdir(parents=True, exist_ok=True)
        for split, rows in splits.items():
            text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            storage.write_text(flags.output / f"{split}.jsonl", text)
            print(f"{split}: {len(rows):,} pairs in {len({row['document'] for row in rows})} chats")
    except (UserError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
