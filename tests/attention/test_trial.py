"""The trials of the GPU kernels, with plain functions in the kernels' places."""

import logging
import os
from unittest import mock

import pytest
import torch
from attention import cases
from torch.utils.checkpoint import checkpoint

from mtgraph.attention import attend, backends_used, dispatch, planned, scatter, trial
from mtgraph.attention.trial import Call
from mtgraph.kernels.torch_settings import allows_tf32
from mtgraph.kernels.triton.trial import error_of

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def fresh(monkeypatch):
    monkeypatch.setattr(dispatch, "failures", {})
    cached = dispatch.passes, dispatch.wins_race
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


@pytest.fixture
def install(monkeypatch, fresh):
    """Puts a function in the place of both kernels, on the CPU."""
    load = dispatch.load

    def install(function):
        for module in ("mtgraph.attention", "mtgraph.attention.dispatch"):
            monkeypatch.setattr(
                f"{module}.load", lambda n: function if n in ("triton", "tiles") else load(n)
            )

    monkeypatch.setattr(dispatch, "is_interpreted", lambda: True)
    return install


def crashes(*args):
    raise RuntimeError("no kernel image")


def has_a_wrong_gradient(q, k, *args):
    return scatter.attend(q, 2 * k - k.detach(), *args)


def truncates_to_tf32(q, k, v, edges, relative, *args):
    def cut(x):
        return x + ((x.detach().view(torch.int32) & -(2**13)).view(x.dtype) - x.detach())

    return scatter.attend(cut(q), cut(k), cut(v), edges, cut(relative), *args)


@pytest.mark.parametrize("backend", ["triton", "tiles"])
@pytest.mark.parametrize("kernel", [crashes, has_a_wrong_gradient])
def test_kernel_that_fails_its_trial_is_replaced_with_one_warning(kernel, backend, install, caplog):
    install(kernel)
    with caplog.at_level(logging.WARNING), backends_used() as names:
        for typed in False, True:
            cases.assert_equals_dgl(backend, cases.GRAPHS["window"](), typed=typed)
    assert caplog.text.count("failed its trial") == 1
    assert list(dispatch.failures) == [backend]
    assert names == {"numba", cases.REFERENCE}


def ignores_the_cap(*args):
    return scatter.attend(*args[:7])


def mixes_up_the_groups(q, k, v, *args):
    group = q.shape[1] // k.shape[1]
    return scatter.attend(q, k.repeat(1, group, 1), v.repeat(1, group, 1), *args)


def needs_one_dtype(q, k, v, *args):
    assert q.dtype == v.dtype
    return scatter.attend(q, k, v, *args)


@pytest.mark.parametrize(
    ("kernel", "key_heads", "dtype", "cap"),
    [
        (ignores_the_cap, 4, torch.float32, 50.0),
        (mixes_up_the_groups, 2, torch.float32, 0.0),
        (needs_one_dtype, 4, torch.bfloat16, 0.0),
    ],
)
def test_each_variant_has_its_own_trial(kernel, key_heads, dtype, cap, install):
    def backends(x, cap):
        with backends_used() as names:
            attend(q, x, x, cases.blocks([3]).listed, backend="triton", cap=cap)
        return names

    q = torch.ones(3, 4, 16)
    install(kernel)
    assert backends(q, 0.0) == {"triton"}
    assert backends(q[:, :key_heads].to(dtype), cap) == {"numba"}


def test_trial_disturbs_neither_checkpointing_nor_dropout(install):
    def recomputed(*args):
        return checkpoint(attend, *args, use_reentrant=False)

    install(scatter.attend)
    cases.assert_runs_and_equals_dgl("triton", cases.scattered(), dropout=0.3, function=recomputed)
    with torch.inference_mode():
        assert dispatch.passes("triton", Call(CPU, torch.float32, 1, 8))


@pytest.mark.parametrize("backend", ["triton", "tiles"])
@pytest.mark.parametrize("size", [32, 128])
def test_trial_allows_for_tf32_only_where_it_is_on(size, backend, install):
    def passes(kernel):
        install(kernel)
        dispatch.passes.cache_clear()
        x = torch.empty(1, 2, size)
        call = Call.of(x, x, x, cases.scattered(), torch.empty(9, size), None, 0.0, 0.0)
        return dispatch.passes(backend, call._replace(tf32=allows_tf32()))  # As on a GPU.

    assert not passes(truncates_to_tf32)
    with cases.tf32():
        assert passes(truncates_to_tf32)
        assert not passes(has_a_wrong_gradient)


def test_a_trial_that_ran_out_of_memory_is_held_again(install):
    def is_full(*args):
        raise torch.OutOfMemoryError

    install(is_full)
    with pytest.raises(torch.OutOfMemoryError):
        dispatch.passes("triton", Call(CPU, torch.float32, 1, 8))
    install(scatter.attend)
    assert dispatch.passes("triton", Call(CPU, torch.float32, 1, 8))


def test_race_times_each_kernel_on_the_same_planned_graph(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(trial, "RACE_NUMBERS", 1)
    clock = [0.0]
    monkeypatch.setattr(trial.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        def kernel(q, k, v, edges, *_):
            assert edges.plan is not None
            clock[0] += seconds
            return q + k + v

        return kernel

    assert trial.race([taking(2), taking(5)], Call(CPU, torch.float32, 1, 8)) == [2, 5]


BPT = cases.packed("bpt", [20]).edges


@pytest.mark.parametrize(
    ("edges", "settings", "expected"),
    [
        (BPT, {}, "tiles"),
        (BPT, {"tiles_take": 1.1}, "tiles"),
        (BPT, {"tiles_take": 2}, "triton"),
        (BPT, {"tiles_take": 2, "deterministic": True}, "tiles"),
        (BPT, {"tiles_take": 2, "failing": ["triton"]}, "tiles"),
        (BPT, {"failing": ["tiles"]}, "triton"),
        (BPT, {"failing": ["tiles", "triton"]}, "torch"),
        (BPT, {"size": 256}, "tiles"),
        (BPT, {"size": 512}, "triton"),
        (cases.blocks([500]), {"capped": True, "tiles_take": 2}, "tiles"),
        (cases.blocks([500]), {"capped": True, "failing": ["tiles"]}, "triton"),
        (cases.scattered(), {}, "triton"),
        (cases.blocks([20, 9], [7, 30], max_distance=None), {"tiles_take": 2}, "tiles"),
        (cases.blocks([500]), {}, "sdpa"),
        (cases.blocks([500]), {"relative": True}, "tiles"),
        (cases.blocks([500]), {"relative": True, "failing": ["tiles"]}, "sdpa"),
        (cases.blocks([20, 9], [7, 30]), {"relative": True}, "sdpa"),
    ],
)
def test_choice_on_a_gpu(edges, settings, expected, fresh, monkeypatch):
    get = settings.get
    monkeypatch.setattr(dispatch, "passes", lambda name, _: name not in get("failing", []))
    monkeypatch.setattr(dispatch, "load", str)
    monkeypatch.setattr(trial, "race", lambda *_: [get("tiles_take", 0.5), 1])
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: get("deterministic"))
    call = Call(GPU, torch.bfloat16, 8, get("size", 64), relative=get("relative", False))
    call = call._replace(capped=get("capped", False))
    assert dispatch.choose("auto", planned(edges), call) == expected


@pytest.mark.parametrize(("collisions", "passes"), [(2, True), (3, False)])
def test_a_collision_in_the_cache_is_tried_again(collisions, passes):
    kernel = mock.Mock(side_effect=[*[FileNotFoundError("stale")] * collisions, None])
    assert (error_of(kernel) is None) == passes


@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), (0o777, False)])
def test_compiled_code_goes_to_a_private_folder_of_the_node(tmp_path, monkeypatch, mode, is_used):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (folder := tmp_path / f"mtgraph-{os.getuid()}").mkdir()
    folder.chmod(mode)
    with mock.patch.dict(os.environ, {"TORCHINDUCTOR_CACHE_DIR": "own"}, clear=True):
        error_of(lambda: None)
        assert os.environ.get("TRITON_CACHE_DIR") == (str(folder / "triton") if is_used else None)
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == "own"
