"""The loss that training minimises: label-smoothed cross-entropy, or a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.config.run import RunConfig
from mtgraph.errors import UserError
from mtgraph.graphs.upload import Parcel
from mtgraph.kernels.cpu.dropout import dropout
from mtgraph.model.batch import Batch
from mtgraph.model.loss import Loss
from mtgraph.model.transformer import Transformer
from mtgraph.targets import Target, reported

# From a batch and the step to sums over the batch's target tokens.
Objective = Callable[[Batch, int], Loss]


def build_objective(config: RunConfig, network: Transformer) -> Objective:
    smoothing, context_weight = config.trainer.label_smoothing, config.trainer.context_weight
    if not config.loss:
        # The Transformer ends in `projected_loss` of model/loss.py, which never holds all logits.
        return lambda batch, _step: network(batch, smoothing, config.trainer.r_drop, context_weight)
    target = loss_target(config.loss)

    def own_loss(batch: Batch, step: int) -> Loss:
        states = dropout(network.decode(batch), network.config.classifier_dropout)
        logits, labels = network.logits(states).float(), batch.labels
        own, sizes = batch.target_tokens, batch.label_counts
        with torch.no_grad():
            nll = functional.cross_entropy(logits[:own], labels[:own], reduction="sum")
        sentences = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes))
        sentences = Parcel(sentences, labels.device).upload()
        given = {"states": states, "sentences": sentences, "label_smoothing": smoothing}
        losses = target(logits=logits, labels=labels, step=step, **given)
        return Loss(
            losses[:own].sum() + context_weight * losses[own:].sum(), nll, nll.new_zeros(())
        )

    return own_loss


def loss_target(config: dict[str, Any]) -> Target:
    optional = ["states", "sentences", "step", "label_smoothing"]
    return Target("loss", config, ["logits", "labels"], optional)


def check_loss(config: RunConfig, vocabulary: int) -> None:
    """Try a user's loss on two made-up sentences."""
    target = loss_target(config.loss or {})
    with torch.random.fork_rng([]), reported(target):
        torch.manual_seed(0)
        logits = torch.randn(7, vocabulary, requires_grad=True)
        losses = target(
            logits=logits * 1,
            labels=torch.randint(vocabulary, [7]),
            states=torch.randn(7, config.model.dim, requires_grad=True),
            sentences=torch.tensor([0, 0, 0, 1, 1, 1, 1]),
            step=1,
            label_smoothing=config.trainer.label_smoothing,
        )
        if not isinstance(losses, Tensor) or losses.shape != (7,):
            found = (
                f"shape {list(losses.shape)}"
                if isinstance(losses, Tensor)
                else type(losses).__name__
            )
            raise UserError(
                f"{target} must return a tensor with one loss for each token, but gave {found} "
                'for 7 tokens. mtgraph takes the mean, so use reduction="none".'
            )
        if not losses.requires_grad:
            raise UserError(f"{target} has no gradient. Compute it from `logits` with torch.")
        losses.sum().backward()
    if not losses.isfinite().all():
        raise UserError(f"{target} is infinite or NaN on random logits. Keep it finite.")
