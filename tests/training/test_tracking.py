import pytest
from training.runs import train

from mtgraph.training import tracking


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


@pytest.mark.slow
def test_resumed_run_continues_its_wandb_run(tmp_path, cache):
    for steps in (2, 4):
        train(tmp_path, cache, max_steps=steps, wandb__mode="offline")
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    stored = b"".join(file.read_bytes() for file in files)
    assert all(key in stored for key in (b"train/loss", b"dev/bleu", b"signature", b"ff_dim"))
