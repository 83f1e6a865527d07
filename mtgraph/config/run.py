"""The whole config of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from mtgraph.config.checks import Checks, Role, setting
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.model import RECALL, DecodingConfig, ModelConfig
from mtgraph.config.training import (
    ClusterConfig,
    FinetuneConfig,
    OptimizerConfig,
    TrainerConfig,
    WandbConfig,
)

HUB_PREFIX = "hf:"
# A user's parts, other than a graph. Each is None while unused.
OWN_PARTS = ("loss", "schedule", "optimizer.custom", "model.encoder_layer", "model.decoder_layer")


@dataclass
class RunConfig:
    """Every setting of a run, as `mtgraph --cfg job` prints them."""

    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    # Who attends to whom: a name, a union such as bpt+repeats, or your `_target_`, and settings.
    graph: dict[str, Any] = field(default_factory=lambda: {"_target_": "mtgraph.graphs.bpt"})
    # `loss=mrt`, `cpo` or `dpo`, or your own `_target_`, and settings. null is cross-entropy.
    loss: dict[str, Any] | None = None
    # The `_target_` and settings of your own learning-rate schedule.
    schedule: dict[str, Any] | None = None
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    decoding: DecodingConfig = field(
        default_factory=DecodingConfig, metadata={"role": Role.SCORING}
    )
    cluster: ClusterConfig = field(default_factory=ClusterConfig, metadata={"role": Role.RESOURCES})
    wandb: WandbConfig = field(default_factory=WandbConfig, metadata={"role": Role.BOOKKEEPING})
    seed: int = 1  # Of the weights, the batches and dropout.
    # By default `outputs/` and a name made of the overrides. Limits, logging, decoding and hardware
    # are no part of the name, so changing them continues the same run.
    run_dir: str = setting("", Role.BOOKKEEPING)
    # Holds downloads and prepared data. It follows `MTGRAPH_CACHE`, or else `XDG_CACHE_HOME`.
    cache_dir: str = setting("~/.cache/mtgraph", Role.BOOKKEEPING)
    # Fine-tune this run, checkpoint or model folder, or `hf:NAME` or `hf:NAME@REVISION`.
    init_from: str | None = None

    def __post_init__(self) -> None:
        Checks("", self).that("seed", 0 <= self.seed < 2**32, "Use 0 to 4294967295.")
        Checks("trainer", self.trainer).that(
            "r_drop",
            not (self.trainer.r_drop and self.loss),
            "R-Drop is part of the built-in loss. Remove trainer.r_drop or loss._target_.",
        )
        for key in ("lora_rank", "add_tokens", "new_vocabulary", "prompt"):
            Checks("finetune", self.finetune).that(
                key,
                bool(self.init_from) or not getattr(self.finetune, key),
                "It needs a model to start from. Set init_from.",
            )
        if not self.model.encoder_layers:
            remedy = "It needs an encoder, and this model has none."
            for section, key, is_right in [
                ("trainer", "word_masking", not self.trainer.word_masking),
                ("dataset", "joint_vocab", self.dataset.joint_vocab),
                ("dataset", "parser", not self.dataset.parser),
            ]:
                Checks(section, getattr(self, section)).that(key, is_right, remedy)
        if self.model.tie in ("all", "inputs") and not self.dataset.joint_vocab:
            # Two vocabularies cannot share a table, so tie all that can be tied.
            self.model = replace(self.model, tie="target" if self.model.tie == "all" else "none")
        self.model = self.model.for_graph(self.graph)
        if self.graph.get("_target_") == RECALL:  # It chooses a window for each sentence itself.
            self.dataset = replace(self.dataset, context=0, overlap=0.0)

    @property
    def has_sentence_phase(self) -> bool:
        """A run from scratch may first learn from single sentences, and only then from windows."""
        return bool(self.trainer.sentence_phase and self.dataset.context and not self.init_from)

    @property
    def targets(self) -> list[str]:
        """The functions and classes that the config names, ours or the user's."""
        parts = self.graph, self.loss, self.schedule, self.optimizer.custom
        named = [*self.model.targets, *(part.get("_target_") for part in parts if part)]
        router = self.graph.get("router")
        named += [router.get("_target_")] if isinstance(router, dict) else []
        named += [*(self.graph.get("of") or []), self.trainer.best_metric.partition(":")[0]]
        named += [str((self.loss or {}).get("metric")).partition(":")[0]]
        return [name for name in map(str, named) if "." in name]


@dataclass
class Job:
    """How a run was asked for. Its texts are redacted."""

    overrides: list[str] = field(default_factory=list)
    command: str = ""
    sweep_dir: str | None = None
    # In a sweep, the overrides that set this job apart.
    name: str = ""
    # The defaults that init_from brought, by dotted key. Checkpoints keep them for a resume.
    inherited: dict[str, Any] = field(default_factory=dict)
    # The keys that the command and the user's own config files set.
    chosen: list[str] = field(default_factory=list)


def role_of(key: str) -> Role:
    """The role of a dotted key, or of a whole section."""
    role, owner = Role.WEIGHTS, RunConfig
    for name in key.split("."):
        known = {f.name: f for f in fields(owner)} if is_dataclass(owner) else {}
        if name not in known:
            break
        role, owner = known[name].metadata.get("role", role), known[name].type  # type: ignore[assignment]
    return role


def dotted(config: Mapping[str, Any]) -> dict[str, Any]:
    """{"model": {"dim": 8}, "seed": 1} as {"model.dim": 8, "seed": 1}. Deeper values stay whole."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        is_section = isinstance(value, Mapping)
        flat |= {f"{name}.{key}": v for key, v in value.items()} if is_section else {name: value}
    return flat
