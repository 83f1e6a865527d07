"""A stand-in CUDA device, on which the GPU's branches run with a CPU build of torch.

Its tensors say `cuda:0`, hold real values and obey CUDA's autocast. Mixing them with the host's or
another device's raises, as does `.numpy()`. Triton's kernels run in its interpreter, and gloo takes
NCCL's place. A CUDA graph is a list of calls. It knows nothing of speed, memory, streams,
`torch.compile` or SDPA's kernels.

    from stand_in import counting, on_stand_in

    @on_stand_in
    def test_a_sum_is_read_once(tmp_path):
        with counting() as counts:
            torch.ones(3, device="cuda").sum().item()
        assert counts.waits.total() == 1, counts

A process cannot be rid of the device again, so such a test runs in a worker, which all of them
share. It may take the fixtures that can be pickled: paths, but not `monkeypatch`. With `on_gpu` in
place of `on_stand_in`, it takes a real GPU where there is one, and nothing is counted there.
`run(function, ...)` calls any top-level function of a test file there, and `run_ranks` does so on
two devices. They skip the test if there is no C++ compiler, or if torch is not a CPU build of the
one version whose private parts this relies on.

`PYTHONPATH=tests python -m stand_in ARGUMENTS` runs mtgraph's command line, and prints the counts.
"""

import functools
import hashlib
import importlib.util
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import contextmanager
from ctypes import CDLL
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from filelock import FileLock

TORCH = "2.13."
SOURCE = Path(__file__).with_name("backend.cpp")
TIMEOUT = 280


@dataclass
class Counts:
    """What the host asked of the device, by source line, such as "training/trainer.py:98".

    waits: whatever stops the host until the device is done. A plain `.to(device)` does that too.
    uploads: copies to the device. unpinned: those of them that were not from pinned memory.
    operations: all that launches a kernel, which views do not.
    """

    waits: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)
    unpinned: Counter = field(default_factory=Counter)
    operations: Counter = field(default_factory=Counter, repr=False)


open_counts = []


@contextmanager
def counting():
    open_counts.append(Counts())
    try:
        yield open_counts[-1]
    finally:
        open_counts.pop()


def on_stand_in(test):
    """Make this test's body run on the stand-in."""

    @functools.wraps(test)
    def outside(**fixtures):
        run(test, **fixtures)

    return pytest.mark.slow(outside)


def on_gpu(test):
    """Make this test's body run on a real GPU if there is one, and else on the stand-in."""

    @functools.wraps(test)
    def outside(**fixtures):
        import torch

        test(**fixtures) if torch.cuda.is_available() else run(test, **fixtures)

    return pytest.mark.slow(outside)


def run(function, *arguments, **options):
    """The function's result on a machine with one GPU."""
    return _collect([_submit(0, 1, function, arguments, options)])[0]


def run_ranks(function, *arguments):
    """The results of `function(me, *arguments)` for both `Rank`s of a machine with two GPUs."""
    from mtgraph.distributed.ranks import Rank

    with tempfile.TemporaryDirectory() as folder:
        ranks = [Rank(n, 2, n, meeting_file=f"{folder}/meeting") for n in (0, 1)]
        return _collect([_submit(me.number, 2, function, (me, *arguments), {}) for me in ranks])


def install(library):
    """Give this process the device, for good."""
    assert "torch" not in sys.modules, "torch looks for CUDA only once."
    backend = CDLL(str(library))
    from stand_in import cuda

    cuda.install(backend)


@functools.cache
def build():
    """The path of backend.cpp as a library. It is compiled once for each source and torch."""
    folder = Path(importlib.util.find_spec("torch").origin).parent
    version = (folder / "version.py").read_text()
    knows_gpus = any((folder / f"lib/libtorch_{kind}.so").exists() for kind in ("cuda", "hip"))
    if f"__version__ = '{TORCH}" not in version or knows_gpus:
        pytest.skip(f"the stand-in GPU needs a CPU build of torch {TORCH}*")
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("the stand-in GPU needs Linux and a C++ compiler")
    key = hashlib.sha256(f"{folder}{version}{SOURCE.read_text()}".encode()).hexdigest()[:16]
    library = SOURCE.with_name("__pycache__") / f"backend-{key}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial, libraries = library.with_suffix(".partial"), folder / "lib"
            command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{folder}/include", SOURCE]
            command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", partial], check=True)
            partial.rename(library)
    return library


_workers = {}


def _submit(number, gpus, function, arguments, options):
    if number not in _workers:
        spawn = multiprocessing.get_context("spawn")
        _workers[number] = ProcessPoolExecutor(1, spawn, install, (build(),))
    where = function.__code__.co_filename, function.__name__
    return _workers[number].submit(_call, gpus, *where, arguments, options)


def _collect(futures):
    done, running = wait(futures, TIMEOUT, FIRST_EXCEPTION)
    try:
        results = [future.result() for future in futures if future in done]
        assert not running, f"The stand-in gave no answer in {TIMEOUT} s."
        return results
    except BaseException:
        # A rank may be waiting for the one that failed.
        is_spoilt = running or len(futures) > 1 or isinstance(sys.exc_info()[1], BrokenExecutor)
        while is_spoilt and _workers:
            for process in _workers.popitem()[1]._processes.values():
                process.kill()
        raise


def _call(gpus, path, name, arguments, options):
    from stand_in import cuda

    cuda.reset(gpus)
    function = _module(path)[name]
    return getattr(function, "__wrapped__", function)(*arguments, **options)


@functools.cache
def _module(path):
    """A test file's names. It is read by its path, with pytest's telling asserts."""
    import ast

    from _pytest.assertion.rewrite import rewrite_asserts

    source = Path(path).read_bytes()
    tree, module = ast.parse(source), type(sys)(f"on_stand_in_{Path(path).stem}")
    rewrite_asserts(tree, source, path)
    module.__file__, sys.modules[module.__name__] = path, module
    exec(compile(tree, path, "exec"), vars(module))
    return vars(module)
