"""The whole config of a run."""

from dataclasses import dataclass, field, replace
from typing import Any

from mtgraph.config.checks import Checks
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.model import DecodingConfig, ModelConfig
from mtgraph.config.training import ClusterConfig, OptimizerConfig, TrainerConfig, WandbConfig


@dataclass
class RunConfig:
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    # A topology function under `_target_`, and its settings.
    graph: dict[str, Any] = field(default_factory=lambda: {"_target_": "mtgraph.graphs.bpt"})
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    decoding: DecodingConfig = field(default_factory=DecodingConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 1
    # Empty is Hydra's output folder.
    run_dir: str = ""
    cache_dir: str = "~/.cache/mtgraph"
    init_from: str | None = None

    def __post_init__(self) -> None:
        Checks("", self).that("seed", 0 <= self.seed < 2**32, "Use 0 to 4294967295.")
        if self.model.tie == "all" and not self.dataset.joint_vocab:
            # Two vocabularies cannot share a table, so tie all that can be tied.
            self.model = replace(self.model, tie="target")
