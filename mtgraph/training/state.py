"""Everything that a step changes, and so everything that a checkpoint must hold."""

import uuid
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mtgraph.config.run import RunConfig
from mtgraph.distributed.world import World
from mtgraph.graphs.topology import Topology
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.training.optimizers import Optimizer
from mtgraph.training.stability import Stability

# The running average moves by EMA_PACE / step, so it spans about the last tenth of the run.
EMA_PACE = 10


@dataclass
class Tally:
    """Sums over steps. Steps that were skipped add their time, but no loss and no tokens."""

    loss: float = 0.0
    nll: float = 0.0
    tokens: int = 0
    seconds: float = 0.0

    def add(self, other: "Tally") -> None:
        self.loss += other.loss
        self.nll += other.nll
        self.tokens += other.tokens
        self.seconds += other.seconds

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclass
class Progress:
    """The same on every rank, so that all take the same decisions."""

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    seconds: float = 0.0  # In the training loop, evaluations and saves included.
    total: Tally = field(default_factory=Tally)
    unlogged: Tally = field(default_factory=Tally)
    latest_dev: dict[str, Any] | None = None
    best_dev: dict[str, Any] | None = None
    stale_evaluations: int = 0
    metrics_rows: int = 0
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Progress":
        tallies: dict[str, Any] = {name: Tally(**stored[name]) for name in ("total", "unlogged")}
        return cls(**stored | tallies)

    @property
    def best_step(self) -> int | None:
        return self.best_dev["step"] if self.best_dev else None

    @property
    def is_evaluated(self) -> bool:
        return self.latest_dev is not None and self.latest_dev["step"] == self.step

    def count_step(self, tally: Tally, ends_epoch: bool) -> None:
        self.step += 1
        self.epoch += ends_epoch
        self.step_in_epoch = 0 if ends_epoch else self.step_in_epoch + 1
        self.total.add(tally)
        self.unlogged.add(tally)

    def count_evaluation(self, scores: dict[str, Any]) -> None:
        self.latest_dev = scores
        self.stale_evaluations += 1
        if self.best_dev is None or merit(scores) > merit(self.best_dev):
            self.best_dev, self.stale_evaluations = scores, 0


def merit(scores: dict[str, Any]) -> tuple[float, float]:
    """BLEU decides. The loss breaks ties, as at 0 early in a run."""
    return scores["bleu"], -scores["nll"]


@dataclass
class State:
    """`published` is what gets scored and saved: the running average, or `network` itself."""

    network: Transformer
    published: Transformer
    optimizer: Optimizer
    progress: Progress = field(default_factory=Progress)
    stability: Stability = field(default_factory=Stability)

    @classmethod
    def fresh(cls, config: RunConfig, subwords: Subwords, world: World) -> "State":
        topology, trainer = Topology(config.graph), config.trainer
        sizes = len(subwords.source), len(subwords.target)

        def build() -> Transformer:
            torch.manual_seed(config.seed)
            network = Transformer(
                config.model, topology, *sizes, trainer.attention, trainer.recompute
            )
            return network.to(world.device)

        network = build()
        published = build().requires_grad_(False) if trainer.ema else network
        return cls(network, published, Optimizer(config.optimizer, network, world))

    def private_tensors(self) -> dict[str, Tensor]:
        """The live tensors that training needs and translation does not."""
        tensors = {f"optimizer/{name}": t for name, t in self.optimizer.state().items()}
        if self.published is not self.network:
            tensors |= {f"raw/{name}": t for name, t in self.network.state_dict().items()}
        return tensors

    @torch.no_grad()
    def update(self, rate: float, step: int) -> None:
        self.optimizer.step(rate)
        if self.published is not self.network:
            averages: list[Tensor] = list(self.published.parameters())
            weights: list[Tensor] = list(self.network.parameters())
            torch._foreach_lerp_(averages, weights, min(1.0, EMA_PACE / step))
