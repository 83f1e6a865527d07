from importlib.util import find_spec

import pytest
from annotated_text import linked

from mtgraph.data import parser
from mtgraph.data.annotations import EDGES, TREES, Arc, annotate
from mtgraph.errors import UserError

NAME = "en_core_web_sm"


@pytest.mark.parametrize("name", ["this", ".", "blank:en", ["os"]])
def test_a_name_that_is_no_installed_pipeline_is_never_loaded(name):
    with pytest.raises(UserError, match=r"is not installed.*spacy download"):
        parser.parser_version(name)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec(NAME), reason=f"needs {NAME}")
def test_a_line_gets_one_tree_and_keeps_what_it_has():
    gold = annotate("Dogs bark", TREES, [])
    with_edge = annotate(" The  dog\u00a0barks.", EDGES, [Arc(0, 1, 4, 6, 9, "own")])
    lines = ["The dog barks. The cat sleeps.", "", gold, with_edge]
    parsed = parser.parse(lines, NAME, "en")
    assert parsed == lines and parsed[2] is gold
    assert [arc.label for arc in parsed[0].arcs].count("root") == 1 and len(parsed[0].arcs) == 8
    assert linked(parsed[3])[:3] == [
        *[("The", "dog", "own"), ("dog", "The", "det"), ("barks", "dog", "nsubj")]
    ]
    with pytest.raises(UserError, match="parses en, and the source is de"):
        parser.parse(lines, NAME, "de")
    with pytest.raises(UserError, match="has 60,000 characters"):
        parser.parse(["a " * 30_000], NAME, "en")
