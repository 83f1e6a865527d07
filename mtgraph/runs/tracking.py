"""A copy of the metrics in wandb. In its own thread, it can neither stall nor fail a run."""

import json
import logging
import os
import queue
import shlex
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from ssl import SSLError
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

from mtgraph.config.run import RunConfig
from mtgraph.errors import UserError
from mtgraph.memory import peak_memory
from mtgraph.model.folder import METRICS
from mtgraph.redaction import redact, redacted

log = logging.getLogger(__name__)
PROBE_SECONDS, UPLOAD_SECONDS = 10, 100


class WandbTracker:
    """A run's wandb run, fed through a queue."""

    def __init__(self, config: RunConfig, run_id: str, name: str, group: str | None) -> None:
        self.entries: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self.exit_code = 0
        path = Path(config.run_dir) / METRICS
        self.entries.put(("history", path.read_bytes() if path.exists() else b""))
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
        self.thread.join(10 if exit_code else UPLOAD_SECONDS + 20)

    def _serve(self, config: RunConfig, run_id: str, name: str, group: str | None) -> None:
        try:
            mode = choose_mode(config.wandb.mode)
            if mode == "disabled":
                return
            run = _start(config, mode, id=run_id, name=redact(name), group=group and redact(group))
            while entry := self.entries.get():
                try:
                    _send(run, config, *entry)
                except Exception as error:
                    if entry[0] == "log":
                        raise
                    # A table or a model needs the server at once. The metrics can wait for it.
                    log.warning("wandb did not take the run's %s: %s", entry[0], error)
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
    elif kind == "history":
        _catch_up(run, content, Path(config.run_dir) / "wandb")
    elif kind == "samples":
        run.log(
            {"samples": wandb.Table(["source", "reference", "output"], list(map(list, content)))}
        )
    else:
        run.summary.update(content)
        if config.wandb.log_model:
            run.log_artifact(Path(config.run_dir) / "model", f"model-{run.id}", type="model")


def _catch_up(run: Any, lines: bytes, folder: Path) -> None:
    """Give wandb the rows of earlier starts that it lacks. Offline, that is all of them.

    An offline run cannot be resumed: of two folders with one id, syncing either erases the other.
    """
    known = run.summary.get("step", 0) if run.resumed else 0
    for line in lines.splitlines():
        with suppress(ValueError, KeyError, TypeError):
            if (row := json.loads(line))["step"] > known:
                run.log({"step": row["step"], **by_split(row)})
    for earlier in list(folder.glob(f"offline-run-*-{run.id}*")):
        if not earlier.samefile(Path(run.dir).parent):
            (folder / "earlier").mkdir(exist_ok=True)
            count = len(list(folder.glob("earlier/*")))  # Starts within a second share a name.
            earlier.rename(folder / "earlier" / f"{count}-{earlier.name}")


def choose_mode(asked: str) -> str:
    """`asked` is wandb.mode. The result is online, offline or disabled."""
    if asked == "auto":
        wish = os.environ.get("WANDB_MODE") or _own_settings().mode
        asked = {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}.get(wish, asked)
    if asked in ("offline", "disabled"):
        return asked
    if _is_logged_in():
        return "online"
    if asked == "online":
        log.warning("wandb stays offline: run `wandb login`, or set WANDB_API_KEY.")
    return "offline"


def _own_settings() -> Any:
    """What wandb reads from its settings files and the environment."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb.setup().settings


def _is_logged_in() -> bool:
    settings = _own_settings()
    import wandb

    # In wandb's own offline mode, which wandb.mode=online overrules, it would not look.
    mode, settings.mode = settings.mode, "online"
    try:
        return bool(wandb.run) or wandb.login(prompt=False, verify=False)
    finally:
        settings.mode = mode


def _start(config: RunConfig, mode: str, **names: Any) -> Any:
    if mode == "online":
        try:
            _probe(_own_settings().base_url)
            return _init(config, mode, **names)
        except Exception as error:
            log.warning(
                f"wandb is offline, as its server cannot be used ({error}). Upload the run later "
                f"with: wandb sync {shlex.quote(config.run_dir)}/wandb/latest-run"
            )
    return _init(config, "offline", **names)


def _probe(url: str) -> None:
    """Raise if there is no way to the server.

    Not `wandb.init` with a timeout: its id then stays in use, and the run cannot go offline.
    """
    try:
        urlopen(url, timeout=PROBE_SECONDS).close()
    except URLError as error:
        # Any answer will do, and certificates are wandb's to judge.
        if not isinstance(error, HTTPError) and not isinstance(error.reason, SSLError):
            raise


def _init(config: RunConfig, mode: Any, **names: Any) -> Any:
    own = _own_settings()
    import wandb

    settings: dict[str, Any] = {"silent": True, "console": "off"}
    settings["x_disable_meta"] = True  # That would be the command line, as it was typed.
    if getattr(own, "finish_timeout", None) == 0:  # Else a lost network holds the job for ever.
        settings["finish_timeout"] = UPLOAD_SECONDS
    run = wandb.init(
        project=config.wandb.project or own.project or "mtgraph",
        entity=config.wandb.entity,
        config=redacted(asdict(config)),
        dir=config.run_dir,
        mode=mode,
        resume="allow" if mode == "online" else None,
        reinit="create_new",  # A notebook may have a wandb run of its own.
        settings=wandb.Settings(**settings),
        **names,
    )
    # wandb drops rows that go back in its own step, as ours do after a resume.
    run.define_metric("*", step_metric="step")
    return run
