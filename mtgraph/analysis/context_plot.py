"""Draws the references' loss against the context that the model got."""

from pathlib import Path
from typing import Any

from mtgraph.analysis.figures import picture
from mtgraph.evaluation.cxmi import curve
from mtgraph.evaluation.significance import Z


def draw_curve(result: dict[str, Any], path: Path) -> None:
    """result: of `evaluate_cxmi`. A bar that misses the dashed line is a significant difference."""
    points, first = curve(result), next(iter(result["nll"]))
    names, losses = list(points), [own["loss"] for own in points.values()]
    joined = sum(name in ("none", "own") or name.isdecimal() for name in names)
    bars = [Z * (own.get("standard_error") or 0) for own in points.values()]
    with picture(path, max(5, 0.8 * len(names)), 3.4) as figure:
        axes = figure.subplots()
        axes.axhline(points[first]["loss"], color="grey", linestyle="--", label=f"loss of {first}")
        axes.plot(names[:joined], losses[:joined], color="C0")
        label = f"loss, and the 95% interval of its gap to {first}"
        axes.errorbar(names, losses, bars, fmt="o", color="C0", capsize=3, label=label)
        axes.set(xlabel="context (earlier sentences)", ylabel="loss (nats a token)")
        axes.legend(frameon=False)
