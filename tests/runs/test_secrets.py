"""Nothing that a run stores, logs or sends holds a secret."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from command_line import call
from small_runs import SMALL, losses, results, small

import mtgraph
from mtgraph.errors import UserError
from mtgraph.redaction import HIDDEN

TOKEN, QUERY = "tok-4f9a77c1", "sig-b81d05e2"
LAYER = """
from mtgraph.layers import EncoderLayer

class Keyed(EncoderLayer):
    def __init__(self, config, key):
        super().__init__(config)
        self.key = key
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(HIDDEN, "")
    monkeypatch.setenv("TOKEN", TOKEN)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def address(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    sides = ((cache / f"corpus/train.{lang}").read_text().splitlines() for lang in ("en", "de"))
    (tmp_path / TOKEN).mkdir()
    (tmp_path / TOKEN / "train.tsv").write_text("".join(map("{}\t{}\n".format, *sides)))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_no_secret(*printed):
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert files
    for place, content in [
        *((path, bytes(path) + path.read_bytes()) for path in files),
        *(("the log", (text.out + text.err).encode()) for text in printed),
    ]:
        assert TOKEN.encode() not in content and QUERY.encode() not in content, place


@pytest.mark.parametrize(
    "more",
    [
        ["-m"],
        pytest.param(
            ["-m", "seed=1,2", "wandb.mode=offline", "trainer.tensorboard=true"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_on_a_secret_address_stores_none_of_it_and_resumes(address, capfd, more):
    urls = f"dataset.urls=['{address}/${{oc.env:TOKEN}}/train.tsv?s={QUERY}']"
    typed = ["dataset=custom", urls, "dataset.vocab_size=400", "dataset.dev_size=5", "cache_dir=c"]
    printed = [call(capfd, *SMALL, *typed, *more, f"trainer.max_steps={n}") for n in (1, 2)]
    assert "Resuming from step 1" in printed[1].err
    assert_no_secret(*printed)


def test_a_folder_and_a_setting_from_the_environment_keep_working(
    tmp_path, cache, capfd, monkeypatch
):
    (tmp_path / "keyed.py").write_text(LAYER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DATA", str(shutil.copytree(cache / "corpus", tmp_path / QUERY)))
    monkeypatch.setenv("SEED", "1234")
    typed = ["dataset.path=${oc.env:DATA}", "seed=${oc.env:SEED}", "run_dir=run"]
    typed += ["model.encoder_layer._target_=keyed.Keyed", "model.encoder_layer.key=${oc.env:TOKEN}"]
    printed = [call(capfd, *small(cache, typed), f"trainer.max_steps={n}") for n in (1, 2)]
    printed.append(call(capfd, "--config-dir", "run", "run_dir=again"))
    assert results(Path("run"))["steps"] == 2 and losses(Path("again")) == losses(Path("run"))
    assert list(results(Path("run"))["hidden"]) == ["model.encoder_layer"]
    assert "seed: 1234" in Path("run/config.yaml").read_text()
    assert_no_secret(*printed)

    def keys():
        network = mtgraph.load("run", trust=["keyed.Keyed"]).networks[0]
        return [module.key for module in network.modules() if hasattr(module, "key")]

    assert keys() == [TOKEN]
    monkeypatch.setenv("TOKEN", "another-one")
    assert "other settings" in call(capfd, *small(cache, typed), expect=1).err
    monkeypatch.delenv("TOKEN")
    with pytest.raises(UserError, match="Set TOKEN"):
        keys()


def test_a_refusal_shows_no_secret(cache):
    with pytest.raises(UserError, match=r"\$\{TOKEN\}") as refusal:
        mtgraph.train(*small(cache, ["dataset.path=no/${oc.env:TOKEN}"]))
    assert TOKEN not in str(refusal.value)


def test_a_crash_shows_no_secret(cache, capfd, monkeypatch):
    def crash(config, _job):
        raise RuntimeError(f"Cannot read {config.dataset.urls}")

    monkeypatch.setattr("mtgraph.training.launch.launch", crash)
    with pytest.raises(RuntimeError, match=r"https://host/a\.tsv'") as crashed:
        mtgraph.train(*small(cache, [f"dataset.urls=[https://ann:{TOKEN}@host/a.tsv?s={QUERY}]"]))
    shown = str(crashed.value) + capfd.readouterr().err
    assert TOKEN not in shown and QUERY not in shown
