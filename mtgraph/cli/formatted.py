"""`translate` for a file whose format is kept: Markdown, HTML, subtitles or wrapped prose."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

from mtgraph.cli import flags as model_flags
from mtgraph.cli import outputs
from mtgraph.data.formats.lines import read_chunks, stream_chunks, without_compression
from mtgraph.errors import UserError
from mtgraph.evaluation.documents import say_context
from mtgraph.translation.glossary import Glossary

log = logging.getLogger(__name__)

SUFFIXES = {
    "lines": "",
    "markdown": ".md .markdown",
    "html": ".html .htm .xhtml",
    "srt": ".srt",
    "vtt": ".vtt",
    "prose": "",
}
NOT_KEPT = {
    "PDF": ".pdf",
    "Word": ".doc .docx",
    "PowerPoint": ".ppt .pptx",
    "OpenDocument": ".odt .odp",
    "RTF": ".rtf",
    "EPUB": ".epub",
    "LaTeX": ".tex",
    "reStructuredText": ".rst",
    "SubStation Alpha": ".ass .ssa",
}
FOR_LINES = "n_best score align attention retrieved prefix prefixes annotations shard".split()  # noqa: SIM905


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=SUFFIXES,
        help="of the input and the output; prose is wrapped text (default: by the file's name, "
        "and else lines)",
    )


def format_of(flags: argparse.Namespace) -> str:
    suffix = Path(without_compression(str(flags.input))).suffix.lower()
    name = next((name for name, own in (SUFFIXES | NOT_KEPT).items() if suffix in own.split()), "")
    if name in NOT_KEPT and not flags.format:
        raise UserError(
            f"{flags.input} is {name}, a format that cannot be kept. Convert it to Markdown, HTML "
            "or SRT first. If it is plain text, add --format lines."
        )
    return flags.format or name or "lines"


def translate(flags: argparse.Namespace, options: dict[str, Any]) -> None:
    from mtgraph.formatted import document  # Here, as `--help` should be quick.

    format = format_of(flags)
    unfit = [name for name in FOR_LINES if getattr(flags, name)] + ["nproc"] * (flags.nproc > 1)
    if unfit:
        raise UserError(
            f"--{unfit[0].replace('_', '-')} works on lines, not on {format}. Leave it out, or add "
            "--format lines."
        )
    is_piped = str(flags.input or "-") == "-"
    name = "standard input" if is_piped else str(flags.input)
    text = "".join(stream_chunks(sys.stdin.buffer, name) if is_piped else read_chunks(flags.input))
    translator = model_flags.load(flags)
    languages = translator.model.source_lang, translator.model.target_lang
    source = document.read(text, format, languages[0], name)
    glossary = flags.glossary and Glossary(flags.glossary, *languages)
    for message in glossary.warnings(source.lines) if glossary else ():
        log.warning(message)
    say_context(translator.model.context, model_flags.asked_context(flags), 1)
    (found,) = document.translate(translator, [source], not flags.no_context, glossary, **options)
    for message in found.warnings:
        log.warning(message)
    with outputs.output_lines(flags.output) as write:
        write([found.text.removesuffix("\n")] * bool(text))
