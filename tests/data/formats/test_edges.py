import pytest
from annotated_text import edge

from mtgraph.data.annotations import Arc
from mtgraph.errors import UserError

TEXT = {"train.en": "<d>\nZoë came.\nThen she left.\n", "train.de": "<d>\na\nb\n"}
SHE = edge((2, 0, "Zoë"), (3, 5, "she"))


def test_an_edge_goes_with_the_line_of_its_dependent(folder):
    forwards = edge((3.0, 8, " left"), (2, 4, "came"), "before ")
    (first, _), (second, _) = folder.write(TEXT | {"train.en.edges": SHE + forwards}).pairs()
    assert (first.number, first.arcs) == (2, (Arc(1, 9, 13, 4, 8, "before"),))
    assert (second.number, second.arcs) == (3, (Arc(-1, 0, 3, 5, 8, "coref"),))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (edge((2, 0, "Zoë"), (2, 5, "came")), "train.en, line 2 has 'ame.' at character 5, not 'c"),
        (edge((1, 0, "Zoë"), (2, 5, "she")), "train.en, line 1 has '<d>'"),
        (edge((0, 0, "Zoë"), (3, 5, "she")), "has no line 0, only 1 to 3"),
        (edge((2, 0, "Zoë"), (4, 5, "she")), "has no line 4"),
        (edge((2, -9, "Zoë"), (3, 5, "she")), "write each edge like this"),
        (edge((2, 0, ""), (3, 5, "she")), "write each edge like this"),
        ('{"head": [2, 0, 3]}', "write each edge like this"),
        ("2 0 3 coref", "write each edge like this"),
    ],
)
def test_an_edge_that_does_not_fit_the_text_is_refused_by_its_line(folder, wrong, message):
    with pytest.raises(UserError, match=f"train.en.edges, line 2: .*{message}"):
        folder.write(TEXT | {"train.en.edges": SHE + wrong}).pairs()
