import logging

import pytest
import torch

from mtgraph.data.synthetic import toy


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """A cache, and in it corpus/: enough of `toy` for an epoch of about ten steps."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "corpus").mkdir()
    for name, text in toy.generate().items():
        lines = text.splitlines(keepends=True)[: 140 if name.startswith("train") else 11]
        (folder / "corpus" / name).write_text("".join(lines), "utf-8")
    return folder


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """These models are too small to gain from a second."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def messages(caplog, monkeypatch):
    """The package's log, which the command line may have taken off the root logger."""
    monkeypatch.setattr(logging.getLogger("mtgraph"), "propagate", True)
    caplog.set_level(logging.INFO, "mtgraph")
    return caplog
