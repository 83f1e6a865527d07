"""What a run tells: metrics.jsonl, wandb, and a progress bar or plain lines."""

import json
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mtgraph import storage
from mtgraph.runs.progress import Progress, StepSums
from mtgraph.runs.tracking import WandbTracker, by_split

log = logging.getLogger(__name__)


@dataclass
class MetricsLog:
    """The writer of a run's metrics. Only rank 0 has a `path`; on the others this does nothing."""

    path: Path | None = None
    tracker: WandbTracker | None = None
    board: Any = None
    bar: Any = None
    shown: StepSums = field(default_factory=StepSums)

    def rewind(self, rows: int) -> None:
        """Drop what was written after the checkpoint, since those steps will be taken again."""
        if self.path:
            lines = (
                self.path.read_text("utf-8", "replace").split("\n") if self.path.exists() else []
            )
            storage.write_text(self.path, "".join(f"{line}\n" for line in lines[:-1][:rows]))

    def write(self, row: dict[str, Any]) -> None:
        # JSON has no word for a number that is not finite.
        row = {k: v if isinstance(v, str) or math.isfinite(v) else None for k, v in row.items()}
        if self.path:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        if self.tracker:
            self.tracker.log(row)
        if self.board:
            for name, value in by_split(row).items():
                self.board.add_scalar(name, value, row["step"])

    def sync(self) -> None:
        if self.path:
            with self.path.open("a") as file:
                os.fsync(file.fileno())

    def train_row(self, progress: Progress, seconds_left: float, **values: float) -> None:
        """The mean since the last scheduled row."""
        sums = progress.unlogged
        tokens = sums.tokens or math.nan
        row = {"step": progress.step, "split": "train", "loss": sums.loss / tokens}
        row |= {"nll": sums.nll / tokens} if sums.nll or not sums.figures else {}
        row |= sums.means | row | {"tokens_per_second": sums.tokens_per_second}
        self.write(row | {"tokens": sums.tokens, "seconds": progress.seconds, **values})
        if self.bar is None:
            log.info(_status(progress.step, sums, seconds_left))

    def dev_row(self, scores: dict[str, Any], is_best: bool) -> None:
        row = {"step": scores["step"], "split": "dev"} | scores
        for direction, own in row.pop("directions", {}).items():
            row |= {f"{direction}/{key}": value for key, value in own.items()}
        self.write(row)
        log.info("step %d  %s%s", scores["step"], describe(scores), "  (best)" * is_best)

    def show(self, progress: Progress, seconds_left: float) -> None:
        if self.bar is not None:
            if progress.unlogged.seconds:  # A GPU's sums come only with each row.
                self.shown = progress.unlogged
            status = _status(progress.step, self.shown, seconds_left)
            self.bar.set_description_str(status, refresh=False)
            self.bar.update(progress.seconds / (progress.seconds + seconds_left) - self.bar.n)

    @contextmanager
    def progress_bar(self) -> Iterator[None]:
        if not (self.path and sys.stderr.isatty()):
            yield
            return
        layout = "{percentage:3.0f}% |{bar:20}| {desc}"
        self.bar = tqdm(total=1, bar_format=layout, leave=False, miniters=0, dynamic_ncols=True)
        # Not tqdm's logging_redirect_tqdm: it would print twice what a rank sends its supervisor.
        handlers = [*logging.getLogger().handlers, *logging.getLogger("mtgraph").handlers]
        for handler in handlers:
            handler.addFilter(self._clear_bar)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(self._clear_bar)
            self.bar.close()
            self.bar = None

    def _clear_bar(self, _record: logging.LogRecord) -> bool:
        self.bar.clear()
        return True


def describe(scores: dict[str, Any]) -> str:
    other = scores.get("best_metric")
    each = [f"{name} {own['bleu']:.2f}" for name, own in scores.get("directions", {}).items()]
    return (
        "dev loss {loss:.3f}  perplexity {perplexity:.5g}  accuracy {accuracy:.1%}  "
        "greedy BLEU {bleu:.2f}".format(**scores)
        + f" ({', '.join(each)})" * bool(each)
    ) + (f"  {other} {scores[other]:.4g}" if other else "")


def _status(step: int, sums: StepSums, seconds_left: float) -> str:
    left = f"  {tqdm.format_interval(seconds_left)} left" if math.isfinite(seconds_left) else ""
    if not sums.seconds:
        return f"step {step}{left}"
    loss = sums.loss / (sums.tokens or math.nan)
    means = "".join(f"{k} {v:.3f}  " for k, v in sums.means.items() if not isinstance(v, str))
    return f"step {step}  loss {loss:.3f}  {means}{sums.tokens_per_second:,.0f} tokens/s{left}"
