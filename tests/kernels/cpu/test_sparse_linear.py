import pytest
import torch
from torch.nn.functional import linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mtgraph.accelerate import AfterRelu, BeforeRelu
from mtgraph.kernels.cpu import sparse_linear
from mtgraph.kernels.cpu import threads as cpu

DIM, UNITS = 256, 2100  # Several tiles, the last of them short.


@pytest.fixture
def kernels_run(monkeypatch):
    """The sparse kernels alone: on some processors, the dense products are ours too."""
    names, run = [], sparse_linear._run
    monkeypatch.setattr(sparse_linear, "_run", lambda f, *a: names.append(f.__name__) or run(f, *a))
    return names


def parts(rows, threshold=0.75):
    """At this threshold, some 5% of the hidden units pass the ReLU."""
    torch.manual_seed(0)
    expand, output = BeforeRelu(DIM, UNITS, True), AfterRelu(UNITS, DIM, True)
    torch.nn.init.normal_(expand.bias, -threshold, 0.1)
    torch.nn.init.normal_(output.bias)
    return expand, output, torch.randn(rows, DIM, requires_grad=True)


def fast(expand, output, x):
    return output(expand(x).relu_())


def recomputed(*args):
    return checkpoint(fast, *args, use_reentrant=False)


def plain(expand, output, x):
    return linear(linear(x, expand.weight, expand.bias).relu(), output.weight, output.bias)


def results(function, expand, output, x):
    out = function(expand, output, x)
    inputs = [w for w in (x, *expand.parameters(), *output.parameters()) if w.requires_grad]
    return [out, *torch.autograd.grad(out.sin().sum(), inputs)]


@pytest.mark.parametrize("function", [fast, recomputed])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_output_and_gradients_equal_the_dense_products(is_frozen, function, kernels_run):
    expand, output, x = parts(257)
    for weight in expand.weight, output.weight:
        weight.requires_grad_(not is_frozen)
    ours = results(function, expand, output, x)
    assert_close(ours, results(plain, expand, output, x), atol=1e-4, rtol=1e-4)
    assert "sampled_matmul" in kernels_run
    assert kernels_run.count("transposed_matmul") == (0 if is_frozen else 2)


def test_the_number_of_threads_changes_no_bit(monkeypatch, kernels_run):
    found = []
    monkeypatch.setattr(cpu.numba, "set_num_threads", lambda _: None)
    for threads in 1, 3:
        monkeypatch.setattr(cpu, "thread_count", lambda _, threads=threads: threads)
        found.append(results(fast, *parts(257)))
    assert_close(*found, atol=0, rtol=0)
    assert kernels_run.count("transposed_matmul") == 4


@torch.no_grad()
def test_a_few_rows_are_sparse_only_with_weights_stored_by_column(kernels_run):
    expand, output, x = parts(3)
    expected = fast(expand, output, x)
    assert not kernels_run
    output.weight.data = output.weight.data.T.contiguous().T
    assert_close(fast(expand, output, x), expected)
    assert kernels_run == ["sparse_matmul"]


def test_many_non_zeros_take_the_dense_products(kernels_run):
    results(fast, *parts(sparse_linear.MIN_TRANSPOSED_ROWS, threshold=0.0))
    assert not kernels_run


def test_a_row_of_nan_stays_so(kernels_run):
    expand, output, x = parts(257)
    x.data[5, 0] = torch.nan
    assert fast(expand, output, x).isnan().any(1).nonzero().tolist() == [[5]]
    assert kernels_run == ["sparse_matmul"]
