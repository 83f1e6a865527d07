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

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, config: RunConfig, run_id: str, name: str, group: str | None) -> None:
        self.entries: queue.SimpleQueue[tuple[str, dict[str, Any]] | None] = queue.SimpleQueue()
        self.exit_code = 0
        self.thread = threading.Thread(
            target=self._serve, args=(config, run_id, name, group), daemon=True
        )
        self.thread.start()

    def log(self, row: dict[str, Any]) -> None:
        values = {f"{row['split']}/{k}": v for k, v in row.items() if k not in ("step", "split")}
        self.entries.put(("log", {"step": row["step"], **values}))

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
                (run.log if entry[0] == "log" else run.summary.update)(entry[1])
            run.finish(self.exit_code)
        except Exception as error:
            log.warning("wandb failed, so the metrics are only in metrics.jsonl: %s", error)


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
        settings=wandb.Settings(silent=True, console="off"),
        **names,
    )
    # wandb drops rows that go back in its own step, as ours do after a resume.
    run.define_metric("*", step_metric="step")
    return run
