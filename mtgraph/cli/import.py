"""Make a model folder from a Hugging Face model, such as NLLB, T5, Llama, Qwen or Gemma."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mtgraph import storage
from mtgraph.cli.flags import Parser, new_folder
from mtgraph.errors import UserError

if TYPE_CHECKING:
    from mtgraph.model.stored import TranslationModel

EXAMPLES = [
    "mtgraph import google-t5/t5-small -o t5 --source-lang en --target-lang de",
    "mtgraph import ./nllb -o nllb-cs --source-lang en --target-lang cs --add-characters train.cs",
    "mtgraph import HuggingFaceTB/SmolLM2-135M-Instruct -o smol --source-lang de --target-lang en",
]
MAX_NEW_TOKENS = 100_000


def main(arguments: list[str]) -> None:
    parser = Parser("import", __doc__, EXAMPLES)
    add = parser.add_argument
    add("name", metavar="NAME_OR_FOLDER", help="a model at Hugging Face, or a folder with one")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--source-lang", required=True, metavar="L", help="a code such as en, or the model's own")
    add("--target-lang", required=True, metavar="L", help="a code such as de, or the model's own")
    add("--revision", help="a branch, tag or commit (default: main)")
    add(
        "--prompt",
        metavar="TEXT",
        help="a decoder-only model's whole prompt, with {source}, {source_lang} and {target_lang} "
        "(default: an instruction in its chat template)",
    )
    add("--graph", default="dense", metavar="NAME", help="a built-in graph (default: dense)")
    for flag, text in [
        ("--coverage", "report the characters of this text file that the vocabulary lacks"),
        ("--add-characters", "report them, and add them to the vocabulary"),
        ("--add-tokens", "add the tokens of this file, one a line"),
    ]:
        add(flag, type=Path, nargs="+", action="extend", default=[], metavar="FILE", help=text)
    flags = parser.parse_args(arguments)
    output = new_folder(flags.output)
    for path in (*flags.coverage, *flags.add_characters, *flags.add_tokens):
        path.stat()  # A missing file is named before the download.

    from mtgraph.convert.importing import open_pretrained
    from mtgraph.convert.tokens import TOKEN_TABLES, grow_tables
    from mtgraph.model.stored import save_model

    languages = flags.source_lang, flags.target_lang
    disk = next(folder for folder in output.absolute().parents if folder.exists())
    model, weights = open_pretrained(
        flags.name, *languages, flags.revision, flags.prompt, flags.graph, disk
    )
    if tokens := _new_tokens(model, flags):
        subwords, rows = model.subwords.with_tokens(tokens)
        added = len(subwords.target) - len(model.subwords.target)
        tables = {key: weights[key] for key in TOKEN_TABLES if key in weights}
        for key, table in grow_tables(tables, rows).items():
            weights.makers[key] = table.to(tables[key].dtype).detach
        model = replace(model, subwords=subwords)
        print(f"Added {added} tokens. Fine-tuning teaches their use.")
    with storage.atomic_folder(output) as folder:
        save_model(folder, model, weights)
    revision = (model.origin or {})["revision"]
    parameters = sum(weight.numel() for weight in weights.values())
    print(
        f"{flags.output} holds {flags.name}{f' at {revision[:10]}' if revision else ''}: "
        f"{parameters:,} parameters, from {flags.source_lang} to {flags.target_lang}."
    )


def _new_tokens(model: "TranslationModel", flags: argparse.Namespace) -> list[str]:
    from mtgraph.data.formats.lines import read_lines
    from mtgraph.tokenizers.coverage import measure_coverage
    from mtgraph.tokenizers.subwords import check_token

    tokenizer, tokens = model.subwords.target, []
    for path in (*flags.coverage, *flags.add_characters):
        coverage = measure_coverage(tokenizer, read_lines(path))
        print(f"{path}: {coverage}")
        if path in flags.add_characters:
            tokens += [character for character, _ in coverage.missing.most_common()]
    for path in flags.add_tokens:
        before = len(tokens)
        for number, line in enumerate(read_lines(path), 1):
            if not line.strip():
                continue
            try:
                check_token(line.strip(), tokenizer)
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}") from error
            tokens.append(line.strip())
            if len(tokens) > MAX_NEW_TOKENS:
                raise UserError(f"{path} has over {MAX_NEW_TOKENS:,} tokens. Keep the commonest.")
        if len(tokens) == before:
            raise UserError(f"{path} is empty. Write one token a line.")
    return tokens
