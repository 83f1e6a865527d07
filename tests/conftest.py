import logging
import os
from pathlib import Path

import pytest
from filelock import FileLock

# Tests run side by side, and idle threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["WANDB_MODE"] = "offline"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MTGRAPH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpora():
    """The folder of public corpora, which are not ours to distribute."""
    if not os.environ.get("MTGRAPH_TEST_DATA"):
        pytest.skip("MTGRAPH_TEST_DATA is not set")
    return Path(os.environ["MTGRAPH_TEST_DATA"])


@pytest.fixture(scope="session")
def toy_run(request, tmp_path_factory, private_cache):
    """A finished run that translates `toy` well. Workers that run side by side share it."""
    from command_line import run

    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(request.config, "workerinput") else own
    folder = shared / "toy" / "run"
    steps = ["trainer.max_steps=200", "trainer.save_every=50", "trainer.eval_every=100"]
    with FileLock(shared / "toy.lock"):
        if not (folder / "results.json").exists():
            run(f"run_dir={folder}", "wandb.mode=disabled", *steps)
    return folder


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """A cache, and in it corpus/: enough of `toy` for an epoch of about ten steps."""
    from mtgraph.data.synthetic import toy

    folder = tmp_path_factory.mktemp("cache")
    (folder / "corpus").mkdir()
    for name, text in toy.generate().items():
        lines = text.splitlines(keepends=True)[: 140 if name.startswith("train") else 11]
        (folder / "corpus" / name).write_text("".join(lines), "utf-8")
    return folder


@pytest.fixture
def messages(caplog, monkeypatch):
    """The package's log, which the command line may have taken off the root logger."""
    monkeypatch.setattr(logging.getLogger("mtgraph"), "propagate", True)
    caplog.set_level(logging.INFO, "mtgraph")
    return caplog


@pytest.fixture(autouse=True, scope="module")
def one_thread(request):
    """The models of the training tests are too small to gain from a second."""
    import torch

    threads = torch.get_num_threads()
    if request.path.parent.name in ("training", "runs", "distributed"):
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def unmended_loops(monkeypatch):
    """As in earlier releases. Mending them changes dev BLEU, and so which checkpoint is best."""
    monkeypatch.setattr("mtgraph.translation.request._loops", lambda _: False)
