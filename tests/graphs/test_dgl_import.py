"""DGL graphs where DGL is installed, and the same results where it is not."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_models import GRAPHS, sentence_nodes

from mtgraph.errors import UserError
from mtgraph.graphs import bpt, dense, dgl_import, strided, window
from mtgraph.graphs.dgl_import import HAS_DGL, import_dgl
from mtgraph.graphs.topology import Topology

needs_dgl = pytest.mark.skipif(not HAS_DGL, reason="needs DGL")


def topology_of(function, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(function=function))
    return Topology({"_target_": "mine.function"})


def run_python(code, folder):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done


@needs_dgl
@pytest.mark.parametrize("function", [bpt, dense, window, strided])
def test_a_built_in_graph_reads_alike_with_and_without_dgl(function, monkeypatch):
    def read(graph):
        return *graph.edges(), graph.edata, graph.num_nodes(), graph.num_edges(), graph.type_count

    with_dgl = function(40, False)
    monkeypatch.setattr("mtgraph.graphs.HAS_DGL", False)
    without = function(40, False)
    assert [isinstance(x, import_dgl().DGLGraph) for x in (with_dgl, without)] == [True, False]
    torch.testing.assert_close(read(without), read(with_dgl))


@pytest.mark.parametrize("has_dgl", {False, HAS_DGL})
def test_a_users_graph_may_change_a_built_in_one(has_dgl, monkeypatch):
    def untyped(length, causal):
        graph = window(length, causal, size=1)
        graph.edata["type"], graph.type_count = torch.zeros_like(graph.edata["type"]), 1
        return graph

    monkeypatch.setattr("mtgraph.graphs.HAS_DGL", has_dgl)
    topology = topology_of(untyped, monkeypatch)
    assert (topology.type_count, topology.graph(3, True).types.tolist()) == (1, [0] * 5)


@needs_dgl
def test_the_manuals_dgl_graph_equals_its_edge_tensors(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "own-graph.md").read_text("utf-8")
    monkeypatch.setitem(
        sys.modules, "sentence_graph", SimpleNamespace(sentence_nodes=sentence_nodes)
    )
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names)
    ours, plain = (
        topology_of(names["sentence_dgl_graph"], monkeypatch),
        Topology(GRAPHS["sentences"]),
    )
    assert ours.type_count == plain.type_count == 17
    for causal in (False, True):
        np.testing.assert_equal(*(vars(t.graph(12, causal, [0, 4, 5])) for t in (ours, plain)))


@needs_dgl
def test_a_dgl_graph_needs_types_and_a_node_for_each_token(monkeypatch):
    graph = import_dgl().graph(([0], [0]))
    topology = topology_of(lambda length, causal: graph, monkeypatch)
    with pytest.raises(UserError, match=r'no edata\["type"\]'):
        topology.build(1, False)
    graph.edata["type"] = torch.tensor([0])
    with pytest.raises(UserError, match=r"1 nodes\. Its first 2 must be the tokens"):
        topology.build(2, False)
    graph = import_dgl().graph(([0], [0]), num_nodes=10**12)
    graph.edata["type"] = torch.tensor([0])
    with pytest.raises(UserError, match="1,000,000,000,000 nodes"):
        topology.build(1, False)
    graph = import_dgl().heterograph({("a", "to", "b"): ([0], [0])})
    with pytest.raises(UserError, match="got a DGLGraph"):
        topology.build(1, False)


def test_a_graph_that_imports_a_missing_dgl_is_told_the_other_form(tmp_path, monkeypatch):
    (tmp_path / "needs_dgl.py").write_text("import dgl\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(UserError, match=r"imports dgl, .* `sources, destinations, types`"):
        Topology({"_target_": "needs_dgl.graph"})


def test_a_dgl_that_fails_to_import_gets_a_remedy(monkeypatch):
    monkeypatch.setattr(dgl_import, "HAS_DGL", True)
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(UserError, match="pip uninstall dgl"):
        import_dgl()


@pytest.mark.slow
def test_without_dgl_the_doctor_passes_and_its_back_end_is_refused(tmp_path):
    code = """
import sys
sys.modules["dgl"] = None
from mtgraph.cli import main
for arguments, status in [("doctor", 0), ("trainer.attention=dgl run_dir=run", 1)]:
    sys.argv[1:] = arguments.split()
    assert main() == status
"""
    done = run_python(code, tmp_path)
    assert "numba on cpu, sdpa on cpu (with numba) match plain torch" in done.stdout
    assert "Error: trainer.attention=dgl is not possible" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_dense_model_translates_without_importing_dgl():
    code = """
import sys
from small_models import saved_model
from mtgraph.translation.translator import Translator
assert len(Translator(saved_model("dense")).translate(["A dog runs."])) == 1
assert "dgl" not in sys.modules
"""
    run_python(code, Path(__file__).parents[1])
