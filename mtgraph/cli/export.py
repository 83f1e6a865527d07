"""Write a model for transformers or CTranslate2, and check it against our own."""

import os
import warnings
from pathlib import Path

from mtgraph.cli.flags import Parser, add_languages, add_trust, new_folder
from mtgraph.errors import require
from mtgraph.model.folder import find_model

EXAMPLES = [
    "mtgraph export runs/t5 --format transformers -o t5-tuned",
    "mtgraph export runs/dense --format ctranslate2 -o dense-ct2",
    "mtgraph export runs/multi --format ctranslate2 --target-lang fr -o french-ct2",
]


def main(arguments: list[str]) -> None:
    parser = Parser("export", __doc__, EXAMPLES)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run, checkpoint or model")
    add("--format", required=True, choices=["transformers", "ctranslate2"], help="who will read it")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add_languages(parser)
    add_trust(parser)
    flags = parser.parse_args(arguments)
    output, source = new_folder(flags.output), find_model(flags.run)
    # Their notices are about loading our own trial copy.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.filterwarnings("ignore", module="transformers")
    require(flags.format, "export")

    from mtgraph.convert.exporting import export_model
    from mtgraph.model.directions import in_direction
    from mtgraph.model.stored import load_model

    model = in_direction(load_model(source, flags.trust), flags.source_lang, flags.target_lang)
    export_model(model, flags.format, output, source)
    print(f"{flags.output} holds the model for {flags.format}. Its README.md shows how to use it.")
