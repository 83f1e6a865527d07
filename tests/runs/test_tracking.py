import json
import os
import socket
import struct
from urllib.request import urlopen

import pytest
from command_line import call
from runs.wandb_server import WandbServer
from small_runs import losses, results, rows, small, train

from mtgraph.runs import tracking


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server of our own, to which a user has logged in with `wandb login --host`."""
    import wandb

    server = WandbServer()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.chdir(tmp_path)
    # A table is an artifact, and the server takes none.
    monkeypatch.setattr(tracking.WandbTracker, "show_samples", lambda *_: None)
    (tmp_path / "settings").write_text(f"[default]\nbase_url = {server.url}\nproject = mine\n")
    (tmp_path / "netrc").write_text(f"machine {server.url[7:]} login user password {'0' * 40}\n")
    wandb.teardown()  # It reads its settings once.
    assert wandb.setup().settings.base_url == server.url
    wandb.teardown()
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


def wandb_command(*arguments):
    from wandb import teardown
    from wandb.cli.cli import cli

    cli.main(list(map(str, arguments)), standalone_mode=False)
    teardown()


def test_auto_is_online_only_if_logged_in(tmp_path, server, monkeypatch):
    from wandb import teardown

    assert (tracking.choose_mode("auto"), tracking.choose_mode("offline")) == ("online", "offline")
    for wish, mode in ("disabled", "disabled"), ("dryrun", "offline"), ("online", "online"):
        monkeypatch.setenv("WANDB_MODE", wish)
        assert tracking.choose_mode("auto") == mode
    (tmp_path / "netrc").unlink()
    teardown()  # It remembers a login.
    assert tracking.choose_mode("auto") == tracking.choose_mode("online") == "offline"


@pytest.mark.slow
def test_after_wandb_offline_a_resumed_run_uploads_nothing_and_syncs_whole(tmp_path, cache, server):
    wandb_command("offline")
    for steps in (2, 4):
        train(tmp_path / "run", cache, max_steps=steps, wandb__mode="auto")
    assert not server.paths
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == 1
    wandb_command("sync", tmp_path / "run/wandb/latest-run")
    assert logged(server.rows(), "train/loss") == list(enumerate(losses(tmp_path / "run"), 1))
    assert server.run["project"]["name"] == "mine"


@pytest.mark.slow
def test_a_start_without_network_is_kept_and_the_next_uploads_it(
    tmp_path, cache, server, monkeypatch, messages
):
    run_dir = tmp_path / "run"
    train(run_dir, cache, max_steps=2, wandb__mode="auto")
    with socket.socket() as closed, monkeypatch.context() as outage:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        outage.setattr(tracking, "urlopen", lambda _url, timeout: urlopen(url, timeout=timeout))
        train(run_dir, cache, max_steps=4, wandb__mode="auto")
    assert "wandb sync" in messages.text and len(logged(server.rows(), "train/loss")) == 2
    assert logged(read_back(run_dir)[1], "train/loss") == list(enumerate(losses(run_dir), 1))
    train(run_dir, cache, max_steps=6, wandb__mode="auto")
    assert logged(server.rows(), "train/loss") == list(enumerate(losses(run_dir), 1))
    assert not list(run_dir.glob("wandb/offline-run-*"))


def test_a_failed_table_costs_no_metrics(tmp_path, cache, monkeypatch, messages):
    monkeypatch.setattr("wandb.Table", lambda *_: 1 / 0)
    train(tmp_path, cache, max_steps=2, eval_every=1, wandb__mode="offline")
    assert "did not take the run's samples" in messages.text
    _, history, summary, _ = read_back(tmp_path)
    assert len(logged(history, "train/loss")) == 2 and summary["steps"] == 2


def test_failing_wandb_does_not_stop_training(tmp_path, cache, monkeypatch, messages):
    monkeypatch.setattr(tracking, "_start", lambda *_, **__: 1 / 0)
    assert train(tmp_path, cache, max_steps=2, wandb__mode="offline")["steps"] == 2
    assert "wandb failed" in messages.text


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with a 7-byte header on each fragment."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, fragments = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, position)
        fragments += content[position + 7 : position + 7 + size]
        position += 7 + size
        position += -position % 2**15 if -position % 2**15 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(fragments)
            fragments = b""


def read_back(run_dir):
    """The header of each start, then all rows, summary values and artifacts."""

    def as_dict(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    files = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime)
    records = [record for file in files for record in wandb_records(file)]
    return (
        [r.run for r in records if r.HasField("run")],
        [as_dict(r.history.item) for r in records if r.HasField("history")],
        as_dict(item for r in records for item in r.summary.update),
        [r.artifact for r in records if r.HasField("artifact")],
    )


def logged(history, key):
    return [(row["step"], row[key]) for row in history if key in row]


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_wandb_run(tmp_path, cache, capfd):
    sweep = "-m", "seed=1,2", "trainer.max_steps=3", "wandb.mode=offline", "wandb.log_model=true"
    call(capfd, f"run_dir={tmp_path}/sweep", *small(cache, sweep))
    ids = set()
    for seed, folder in enumerate([tmp_path / "sweep/0", tmp_path / "sweep/1"], 1):
        (header, *_), history, summary, artifacts = read_back(folder)
        ids.add(header.run_id)
        assert (header.display_name, header.run_group) == (f"seed={seed}", "sweep")
        assert {item.key: item.value_json for item in header.config.update}["seed"] == str(seed)
        assert logged(history, "train/loss") == list(enumerate(losses(folder), 1))
        assert logged(history, "dev/bleu") == [(3, rows(folder, "dev")[0]["bleu"])]
        keys = {key.partition(".")[0] for row in history for key in row}
        assert {
            "train/learning_rate",
            "train/gradient_norm",
            "memory/peak_cpu_gib",
            "samples",
        } <= keys
        assert summary["test"] == results(folder)["test"]
        assert "model" in {artifact.type for artifact in artifacts}
    assert len(ids) == 2


@pytest.mark.slow
def test_resumed_run_continues_its_tensorboard(tmp_path, cache):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for steps in (2, 4):
        train(tmp_path, cache, max_steps=steps, tensorboard=True)
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(losses(tmp_path))
