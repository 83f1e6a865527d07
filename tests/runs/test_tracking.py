import json
import struct

import pytest
from command_line import call
from small_runs import losses, results, rows, small, train

from mtgraph.runs import tracking


@pytest.fixture
def logged_out(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


def test_auto_is_online_only_if_logged_in(tmp_path, logged_out, monkeypatch):
    assert tracking.choose_mode("auto") == tracking.choose_mode("online") == "offline"
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password made-up\n")
    assert tracking.choose_mode("auto") == "online"
    assert tracking.choose_mode("offline") == "offline"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert tracking.choose_mode("auto") == "disabled"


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
def test_resumed_run_continues_its_wandb_run_and_its_tensorboard(tmp_path, cache):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for steps in (2, 4):
        train(tmp_path, cache, max_steps=steps, wandb__mode="offline", tensorboard=True)
    headers, history, _, _ = read_back(tmp_path)
    assert len({header.run_id for header in headers}) == 1
    assert logged(history, "train/loss") == list(enumerate(losses(tmp_path), 1))
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(losses(tmp_path))
