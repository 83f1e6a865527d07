"""A copy of the metrics in wandb. In its own thread, it can neither stall nor fail a run."""

import logging
import netrc
import os
import queue
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from mtgraph.config.run import RunConfig
from mtgraph.errors import UserError
from mtgraph.memory import peak_memory

log = logging.getLogger(__name__)


class WandbTracker:
    """A run's wandb run, fed through a queue."""

    def __init__(self, config: RunConfig, run_id: str, name: str, group: str | None) -> None:
        self.entries: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self.exit_code = 0
        self.thread = threading.Thread(
            target=self._serve, args=(config, run_id, name, group), daemon=True
        )
        self.thread.start()

    def log(self, row: dict[str, Any]) -> None:
        memory = {f"memory/peak_{name}_gib": size / 2**30 for name, size in peak_memory().items()}
        self.entries.put(("log", {"step": row["step"], **by_split(row), **memory}))

    def show_samples(self, samples: list[tuple[str, str, str]]) -> None:
        self.entries.put(("samples", samples))

    def summarise(self, results: dict[str, Any]) -> None:
        self.entries.put(("summary", results))

    def close(self, exit_code: int) -> None:
        """Wait for the upload; only briefly if the run is being ended."""
        self.exit_code = exit_code
        self.entries.put(None)
        self.thread.join(10 if exit_code else 120)

    def _serve(self, config: RunConfig, run_id: str, name: str, group: str | None) -> None:
        mode = choose_mode(config.wandb.mode)
        if mode == "disabled":
            return
        try:
            run = _start(config, mode, id=run_id, name=name, group=group)
            while entry := self.entries.get():
                _send(run, config, *entry)
            run.finish(self.exit_code)
        except Exception as error:
            log.warning("wandb failed, so the metrics are only in metrics.jsonl: %s", error)


def by_split(row: dict[str, Any]) -> dict[str, float]:
    """A row of metrics.jsonl under names such as dev/bleu."""
    values = {k: v for k, v in row.items() if k != "step" and not isinstance(v, str | None)}
    return {f"{row['split']}/{key}": value for key, value in values.items()}


def tensorboard_writer(run_dir: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("trainer.tensorboard=true needs `pip install tensorboard`.") from None
    # The steps after the checkpoint are taken again, so their earlier rows are hidden.
    return SummaryWriter(str(run_dir / "tensorboard"), purge_step=step + 1)


def _send(run: Any, config: RunConfig, kind: str, content: Any) -> None:
    import wandb

    if kind == "log":
        run.log(content)
    elif kind == "samples":
        run.log(
            {"samples": wandb.Table(["source", "reference", "output"], list(map(list, content)))}
        )
    else:
        run.summary.update(content)
        if config.wandb.log_model:
            run.log_artifact(Path(config.run_dir) / "model", f"model-{run.id}", type="model")


def choose_mode(asked: str) -> str:
    if asked == "auto":
        asked = os.environ.get("WANDB_MODE", "auto")
    if asked in ("offline", "disabled"):
        return asked
    if _is_logged_in():
        return "online"
    if asked == "online":
        log.warning("wandb stays offline: run `wandb login`, or set WANDB_API_KEY.")
    return "offline"


def _is_logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC", Path.home() / ".netrc")).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        return False


def _start(config: RunConfig, mode: Any, **names: Any) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    run = wandb.init(
        project=config.wandb.project,
        entity=config.wandb.entity,
        config=asdict(config),
        dir=config.run_dir,
        mode=mode,
        resume="allow" if mode == "online" else None,
        reinit="create_new",  # A notebook may have a wandb run of its own.
        settings=wandb.Settings(silent=True, console="off"),
        **names,
    )
    # wandb drops rows that go back in its own step, as ours do after a resume.
    run.define_metric("*", step_metric="step")
    return run
