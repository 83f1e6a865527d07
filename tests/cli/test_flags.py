import shlex
from argparse import ArgumentParser
from importlib import import_module

import pytest

from mtgraph.cli import COMMANDS
from mtgraph.cli.flags import Parser

WITH_FLAGS = [command for command in COMMANDS if command != "prepare"]


@pytest.fixture(params=WITH_FLAGS)
def parser(request, monkeypatch):
    """The parser that a command has built, caught as it is about to parse."""

    def catch(self, arguments):
        raise SystemExit(self)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        for method in ("parse_args", "parse_intermixed_args"):
            patch.setattr(ArgumentParser, method, catch)
        import_module(f"mtgraph.cli.{request.param}").main([])
    return caught.value.code


def test_every_command_refuses_repeats_and_shows_examples_that_parse(parser):
    assert isinstance(parser, Parser)
    examples = parser.format_help().partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        words = shlex.split(example.partition("mtgraph ")[2], comments=True)
        assert f"mtgraph {words[0]}" == parser.prog
        parser.parse_intermixed_args(words[1:])


@pytest.mark.parametrize(
    "line", ["-o a x --output b", "--n=1 --n 2 x", "x --pair a b --pair a c", "--n 5 x --n 1"]
)
def test_a_repeated_flag_is_refused_unless_it_says_the_same(capsys, line):
    parser = Parser("test", None, [])
    parser.add_argument("runs", nargs="+")
    parser.add_argument("-o", "--output")
    parser.add_argument_group("group").add_argument("--pair", nargs=2)
    parser.add_mutually_exclusive_group().add_argument("--n", type=int, default=5)
    with pytest.raises(SystemExit):
        parser.parse_intermixed_args(line.split())
    assert "given twice" in capsys.readouterr().err
    flags = parser.parse_intermixed_args(["x", "--n", "3", "y", "--n", "3"])
    assert (flags.runs, flags.n) == (["x", "y"], 3)


@pytest.mark.parametrize("flag", ["--beam", "--n-best", "--mbr", "--batch-tokens"])
def test_an_absurd_size_is_refused_before_the_model_is_looked_for(capsys, flag):
    with pytest.raises(SystemExit):
        import_module("mtgraph.cli.translate").main(["nowhere", flag, str(10**16)])
    assert f"{flag}: {10**16} is not possible. The limit is" in capsys.readouterr().err
