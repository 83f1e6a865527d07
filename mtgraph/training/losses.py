"""Losses on whole translations. They use only what a researcher's own may: see docs/own-loss.md."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from mtgraph.errors import UserError
from mtgraph.training.sequence_objective import Sentences


def mrt(
    batch: Sentences,
    metric: str = "bleu",
    samples: int = 8,
    temperature: float = 1.0,
    top_k: int | None = 10,
    alpha: float = 0.1,
    grpo: bool = False,
    cross_entropy: float = 0.0,
) -> Tensor:
    """Minimum risk training (Shen et al. 2016), or GRPO (Shao et al. 2024) without its KL term."""
    _check(samples=samples > 1, alpha=alpha > 0, cross_entropy=cross_entropy >= 0)
    drawn = batch.sample(samples, temperature=temperature, top_k=top_k)
    rewards = batch.rewards(drawn, metric)
    # Equal rewards must give no gradient at all, since Adam would magnify a rounding error.
    best = rewards.amax(1)
    regrets = best[:, None] - rewards
    references = [[text] if cross_entropy else [] for text in batch.references]
    log_probs = batch.log_probs([own + more for own, more in zip(drawn, references, strict=True)])
    log_probs, of_references = log_probs[:, :samples], log_probs[:, samples:].sum(1)
    if grpo:
        advantages = (regrets.mean(1, True) - regrets) / (regrets.std(1, keepdim=True) + 1e-4)
        losses = -(advantages * log_probs / batch.lengths(drawn)).mean(1)
    else:
        repeats = [[text in own[:n] for n, text in enumerate(own)] for own in drawn]
        is_repeat = torch.tensor(repeats, device=log_probs.device)
        shares = (alpha * log_probs).masked_fill(is_repeat, -math.inf).softmax(1)
        losses = 1 - best + (shares * regrets).sum(1)
    batch.log(skipped=regrets.amax(1) == 0)
    if cross_entropy:
        batch.log(nll=-of_references / batch.mean_length)
    return losses - cross_entropy * of_references / batch.mean_length


def cpo(batch: Sentences, beta: float = 0.1, cross_entropy: float = 1.0) -> Tensor:
    """Contrastive preference optimisation (Xu et al. 2024): DPO with no model to compare with."""
    return dpo(batch, torch.zeros([]), beta, cross_entropy)


def dpo(
    batch: Sentences, initial_log_probs: Tensor, beta: float = 0.1, cross_entropy: float = 0.0
) -> Tensor:
    """Direct preference optimisation (Rafailov et al. 2023)."""
    _check(beta=beta > 0, cross_entropy=cross_entropy >= 0)
    log_probs = batch.log_probs(batch.preferences)
    chosen, rejected = (log_probs - initial_log_probs).unbind(1)
    is_same = torch.tensor([a == b for a, b in batch.preferences], device=log_probs.device)
    margins = beta * (chosen - rejected).masked_fill(is_same, 0)
    nll = -log_probs[:, 0] / batch.mean_length
    batch.log(nll=nll, margin=margins, accuracy=(margins > 0)[~is_same], skipped=is_same)
    return cross_entropy * nll - logsigmoid(margins)


def _check(**is_possible: bool) -> None:
    for name in (name for name, holds in is_possible.items() if not holds):
        raise UserError(f"loss.{name} is too small. See docs/sequence-training.md.")
