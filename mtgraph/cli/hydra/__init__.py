"""The glue to Hydra, which no other package imports."""

import sys
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel carries the folder inside the package. A checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("model", "graph", "loss", "optimizer", "trainer", "dataset", "cluster", "experiment")

if sys.version_info >= (3, 14):
    from unittest.mock import patch

    # Hydra 1.3 gives one flag a help text that is not a string, and argparse 3.14 refuses that.
    # Switch the check off while Hydra builds its parser.
    _main = import_module("hydra.main")
    _unchecked = patch.object(ArgumentParser, "_check_help", lambda *_: None, create=True)
    vars(_main)["get_args_parser"] = _unchecked(_main.get_args_parser)
