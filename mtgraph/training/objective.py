"""What training minimises: label-smoothed cross-entropy, R-Drop, or a user's function."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mtgraph.config.run import RunConfig
from mtgraph.errors import UserError
from mtgraph.graphs.upload import upload
from mtgraph.model.batch import Batch
from mtgraph.model.log_probs import LABEL, chunk_rows
from mtgraph.model.transformer import Transformer
from mtgraph.runs.progress import Figures
from mtgraph.targets import Target, reported
from mtgraph.training.loader import MicroBatch, Shard
from mtgraph.training.precision import Precision


class Loss(NamedTuple):
    """Sums over a batch: of the loss, and of -log p over the labels that are no context."""

    total: Tensor
    nll: Tensor


class Objective:
    """A loss for each token. `SequenceObjective` is that for each sentence."""

    def __init__(self, config: RunConfig, network: Transformer) -> None:
        self.config, self.network = config, network
        self.own = loss_target(config.loss) if config.loss else None

    def start(self, step: int, precision: Precision) -> None:
        """Before training begins or goes on, with this many steps behind it."""

    def begin(self, shard: Shard) -> None:
        """Before each step, on every rank."""

    def forget(self) -> None:
        """The step starts again, so what it has logged does not count."""

    def __call__(self, micro_batch: MicroBatch, step: int) -> Loss:
        batch, trainer = micro_batch.pinned.upload(), self.config.trainer
        settings = trainer.label_smoothing, trainer.context_weight
        if self.own:
            return own_loss(self.network, self.own, batch, step, *settings)
        if trainer.r_drop:
            return r_drop(self.network, batch, trainer.r_drop, *settings)
        return cross_entropy(self.network, batch, *settings)

    def figures(self) -> Figures:
        """What the loss has logged since the last time, on all ranks."""
        return {}


def cross_entropy(
    network: Transformer,
    batch: Batch,
    smoothing: float = 0.0,
    context_weight: float = 0.0,
    states: Tensor | None = None,
) -> Loss:
    inputs = network.head_inputs(network.label_states(batch) if states is None else states)
    shares = _shares(batch, context_weight)
    weights = torch.stack([-w * shares for w in smoothed(smoothing, len(network.output_matrix))], 1)
    total, log_probs = network.head.weighted_sum(inputs, batch.labels, weights)
    return Loss(total, -log_probs[: batch.target_tokens].sum())


def smoothed(smoothing: float, vocabulary: int) -> tuple[float, float]:
    """The weights of a label's log p and of the sum of all, if the others share `smoothing`."""
    of_each = smoothing / (vocabulary - 1)
    return 1 - smoothing - of_each, of_each


def r_drop(
    network: Transformer, batch: Batch, weight: float, smoothing: float, context_weight: float
) -> Loss:
    """Liang et al. (2021): the mean loss of two passes, plus `weight` times their mean KL."""

    def divergence(first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
        a, b = network.logits(first).float(), network.logits(second).float()
        # The normalisers cancel, since p - q sums to zero.
        return (((a.softmax(1) - b.softmax(1)) * (a - b)).sum(1) * shares).sum() / 2

    passes = network.label_states(batch), network.label_states(batch)
    one, other = (cross_entropy(network, batch, smoothing, context_weight, x) for x in passes)
    size = chunk_rows(len(network.output_matrix), network.device)
    chunks = zip(*(x.split(size) for x in (*passes, _shares(batch, context_weight))), strict=True)
    total = weight * sum(checkpoint(divergence, *chunk, use_reentrant=False) for chunk in chunks)
    return Loss(total + (one.total + other.total) / 2, (one.nll + other.nll) / 2)


def own_loss(
    network: Transformer,
    target: Target,
    batch: Batch,
    step: int,
    smoothing: float,
    context_weight: float,
) -> Loss:
    """All logits exist at once only for a function that asks for them."""
    states, labels, sizes = network.label_states(batch), batch.labels, batch.label_counts
    given = {"states": states, "labels": labels, "step": step, "label_smoothing": smoothing}
    if "sentences" in target.takes:
        sentences = np.repeat(np.arange(len(sizes)), sizes)
        given["sentences"] = upload(torch.from_numpy(sentences), labels.device)
    if "logits" in target.takes:
        given["logits"] = logits = network.logits(states).float()
        log_probs = -torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    else:
        log_probs = network.head.log_probs(network.head_inputs(states), labels)[:, LABEL]
    nll = -log_probs.detach()[: batch.target_tokens].sum()
    return Loss((target(log_probs=log_probs, **given) * _shares(batch, context_weight)).sum(), nll)


def _shares(batch: Batch, context_weight: float) -> Tensor:
    """How much each label counts: [labels]."""
    shares = torch.ones(len(batch.labels), device=batch.labels.device)
    shares[batch.target_tokens :].fill_(context_weight)
    return shares


def loss_target(config: dict[str, Any]) -> Target:
    arguments = ["log_probs", "logits", "labels", "states", "sentences", "step", "label_smoothing"]
    return Target("loss", config, [], [*arguments, "batch", "initial_log_probs"])


def is_sequence_level(config: RunConfig) -> bool:
    return bool(config.loss) and "batch" in loss_target(config.loss or {}).takes


def check_loss(config: RunConfig, vocabulary: int) -> None:
    """Try a user's loss on two made-up sentences."""
    if is_sequence_level(config):
        return  # It is tried on the data.
    target = loss_target(config.loss or {})
    with torch.random.fork_rng([]), reported(target):
        torch.manual_seed(0)
        logits = torch.randn(7, vocabulary, requires_grad=True)
        losses = target(
            logits=logits * 1,
            log_probs=logits.log_softmax(1)[:, 0],
            labels=torch.randint(vocabulary, [7]),
            states=torch.randn(7, config.model.dim, requires_grad=True),
            sentences=torch.tensor([0, 0, 0, 1, 1, 1, 1]),
            step=1,
            label_smoothing=config.trainer.label_smoothing,
        )
        check_losses(target, losses, 7, "token")


def check_losses(target: Target, losses: Any, count: int, unit: str) -> None:
    if not isinstance(losses, Tensor) or losses.shape != (count,):
        found = (
            f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        )
        raise UserError(
            f"{target} must return a tensor with one loss for each {unit}, but gave {found} "
            f'for {count} {unit}s. mtgraph takes the mean, so use reduction="none".'
        )
    if not losses.requires_grad:
        raise UserError(f"{target} has no gradient. Compute it from `log_probs` or `logits`.")
    losses.sum().backward()
    if not losses.isfinite().all():
        raise UserError(f"{target} is infinite or NaN on random logits. Keep it finite.")
