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
        ("--kind bpt+dependency --text Oslo", "Give a CoNLL-U file"),
        ("--text Oslo --causal", "--causal cannot go with a text"),
        ("--sentences 2", "--sentences needs -i FILE"),
    ],
)
def test_the_graph_command_names_a_wrong_setting(flags, message, capfd):
    assert message in call(capfd, "graph", *flags.split(), expect=1).err


TREE = "".join(
    f"{n + 1}\t{word}\t_\t_\t_\t_\t{head}\t{label}\t_\t_\n"
    for n, (word, head, label) in enumerate([("$a$", 2, "nsubj:pass"), ("<b>", 0, "root")])
)


def test_a_tree_is_drawn_over_its_words(capfd, tmp_path):
    (tmp_path / "a.conllu").write_text(f"# text = $a$ <b>\n{TREE}\n" * 2)
    flags = "--kind", "dependency", "--set", "window=0", "-i", tmp_path / "a.conllu"
    printed = call(capfd, "graph", *flags, "--sentences", "1-2", "-o", tmp_path / "a.svg").out
    # For each sentence: two loops, the arc both ways, and the root's.
    assert "4 tokens: 4 nodes and 10 edges" in printed
    drawn = (tmp_path / "a.svg").read_text("utf-8")
    assert drawn.count(">nsubj<") == 2 and ">$a$<" in drawn and "&lt;b&gt;" in drawn


def test_a_union_is_counted_over_a_text(capfd):
    flags = "--kind", "window+repeats", "--set", "window.size=1", "--text", "Oslo, or oslo"
    assert "4 tokens: 4 nodes and 12 edges" in call(capfd, "graph", *flags).out
