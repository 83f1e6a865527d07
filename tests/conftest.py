import os
from pathlib import Path

import pytest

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
def toy_run(tmp_path_factory, private_cache):
    """A finished run that translates `toy` well."""
    from command_line import run

    folder = tmp_path_factory.mktemp("toy") / "run"
    steps = ["trainer.max_steps=200", "trainer.save_every=50", "trainer.eval_every=100"]
    run(f"run_dir={folder}", "wandb.mode=disabled", *steps)
    return folder
