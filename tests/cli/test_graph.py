import pytest
from command_line import call


def test_the_graph_command_counts_with_the_settings_given(capfd):
    flags = "--kind window --set size=1 --length 4 --causal"
    printed = call(capfd, "graph", *flags.split()).out
    assert printed.startswith(
        "window size=1 max_distance=16, decoder, 4 tokens: 4 nodes and 7 edges"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-k 2 --set k=3", "k is given twice"),
        ("--set clip=1 --set clip=2", "clip is given twice"),
        ("--set clip", "Write --set clip=VALUE"),
        ("--set clip=[", "graph.clip=[ is not possible"),
        ("--kind dense -k 2", "graph.k is not a setting of mtgraph.graphs.dense"),
        ("--kind windows", "Did you mean window?"),
    ],
)
def test_the_graph_command_names_a_wrong_setting(flags, message, capfd):
    assert message in call(capfd, "graph", *flags.split(), expect=1).err
