"""How a model is trained, where, and who is told about it."""

from dataclasses import dataclass, field
from typing import Any

from mtgraph.config.checks import Checks
from mtgraph.config.roles import Role, setting
from mtgraph.errors import suggest

BACKENDS = ("auto", "dgl", "torch", "sdpa", "numba", "triton", "tiles")
MAX_PROCESSES, MAX_NODES, MAX_LORA_RANK = 1024, 10_000, 4096
METRICS = ("bleu", "chrf", "chrf++", "ter", "comet")


def metric_problem(name: str) -> str | None:
    """The remedy, if this cannot be a metric's name."""
    is_possible = name in METRICS or name.startswith("comet:") or "." in name
    return None if is_possible else f"{suggest(name, METRICS)} Your own is named module.function."


@dataclass
class OptimizerConfig:
    """The update rule and its learning-rate schedule."""

    name: str = "noam"
    # Noam's peak is factor / sqrt(model.dim * warmup_steps). A peak_rate takes its place.
    factor: float = 1.0
    peak_rate: float | None = None
    warmup_steps: int = 4000
    hold_steps: int = 0
    # None decays by the inverse square root. A power decays to zero at decay_steps, which
    # is by default where trainer.max_steps or trainer.max_epochs ends the run.
    decay_power: float | None = None
    decay_steps: int | None = setting(None, Role.NUMERICS)
    beta1: float = 0.9
    beta2: float = 0.98
    epsilon: float = 1e-9
    weight_decay: float = 0.0
    # Added to every gradient, times the weight: what torch.optim.Adam calls weight decay.
    l2: float = 0.0
    # A user's optimizer._target_ and its settings, which take the place of `name`.
    custom: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check = Checks("optimizer", self)
        check.one_of("name", ("noam", "lamb", "muon"))
        check.positive("factor", "peak_rate", "decay_power", "epsilon")
        check.at_least(1, "warmup_steps")
        check.at_least(0, "hold_steps", "weight_decay", "l2")
        check.that("l2", not (self.l2 and self.custom), "Your own optimizer must add it. Use 0.")
        check.at_least(self.warmup_steps + self.hold_steps + 1, "decay_steps")
        check.that(
            "decay_steps",
            self.decay_steps is None or self.decay_power is not None,
            "It ends a polynomial decay: also set optimizer.decay_power, to 1 for a linear one.",
        )
        check.fraction("beta1", "beta2")

    def peak(self, dim: int) -> float:
        """The highest learning rate, for a model of this width."""
        return self.peak_rate or self.factor * (dim * self.warmup_steps) ** -0.5


@dataclass
class TrainerConfig:
    """The training loop: limits, batches, regularisation, checkpoints and hardware."""

    # Training ends at the first of these limits that is reached.
    max_steps: int | None = setting(100_000, Role.RESOURCES)
    max_epochs: int | None = setting(None, Role.RESOURCES)
    max_minutes: float | None = setting(None, Role.RESOURCES)
    patience: int | None = setting(None, Role.RESOURCES)

    batch_tokens: int = 4096
    micro_batch_tokens: int = setting(2048, Role.RESOURCES)
    label_smoothing: float = 0.1
    clip_norm: float | None = 2.0
    clip_percentile: float | None = None
    ema: bool = False
    r_drop: float = 0.0
    subword_sampling: float = 0.0
    word_masking: float = 0.0

    # These shape the windows of dataset.context, and do nothing without it.
    context_weight: float = 0.0
    min_context: int | None = None
    sentence_share: float = 0.0
    sentence_phase: float = 0.0

    log_every: int = setting(100, Role.BOOKKEEPING)
    eval_every: int = setting(1000, Role.RESOURCES)
    # Score only about this many dev sentences of each direction, always the same. None is all.
    eval_sentences: int | None = None
    best_metric: str = "bleu"
    save_every: int = setting(1000, Role.RESOURCES)
    save_minutes: float | None = setting(15.0, Role.RESOURCES)
    average_last: int = setting(5, Role.SCORING)
    # None keeps as many as average_last needs, and at least two.
    keep_last: int | None = setting(None, Role.RESOURCES)

    # Processes on each node. None is one for each visible GPU, or one without any.
    nproc: int | None = setting(None, Role.RESOURCES)
    precision: str = setting("auto", Role.NUMERICS)
    attention: str = setting("auto", Role.RESOURCES)
    recompute: bool = setting(False, Role.RESOURCES)
    compile: bool = setting(False, Role.RESOURCES)
    deterministic: bool = setting(False, Role.RESOURCES)
    tensorboard: bool = setting(False, Role.BOOKKEEPING)

    def __post_init__(self) -> None:
        check = Checks("trainer", self)
        check.at_least(1, "max_steps", "max_epochs", "patience", "nproc")
        check.at_least(1, "batch_tokens", "micro_batch_tokens")
        check.at_least(1, "log_every", "eval_every", "save_every", "keep_last", "average_last")
        check.that("nproc", (self.nproc or 1) <= MAX_PROCESSES, f"The limit is {MAX_PROCESSES:,}.")
        check.positive("max_minutes", "save_minutes", "clip_norm", "clip_percentile")
        check.that("clip_percentile", (self.clip_percentile or 0) <= 100, "Use 100 or less.")
        check.fraction("label_smoothing", "subword_sampling", "word_masking", "sentence_phase")
        for key in ("context_weight", "sentence_share"):
            check.that(key, 0 <= getattr(self, key) <= 1, "Use 0 to 1.")
        check.at_least(1, "min_context", "eval_sentences")
        check.at_least(0, "r_drop")
        check.one_of("precision", ("auto", "fp32", "bf16", "fp16"))
        check.one_of("attention", BACKENDS)
        problem = metric_problem(self.best_metric)
        check.that("best_metric", not problem, str(problem))


@dataclass
class FinetuneConfig:
    """Which weights of the init_from model learn, and what becomes of its vocabulary."""

    # Shell patterns over the names that `mtgraph inspect` shows.
    freeze: list[str] = field(default_factory=list)
    lora_rank: int = 0
    # None is twice the rank.
    lora_alpha: float | None = None
    lora_targets: list[str] = field(default_factory=lambda: ["*"])
    add_tokens: list[str] = field(default_factory=list)
    # Those of the corpus that a pretrained vocabulary would lose.
    add_characters: bool = True
    new_vocabulary: bool = False
    # For a decoder-only model, as `import --prompt`. None keeps that of init_from.
    prompt: str | None = None

    def __post_init__(self) -> None:
        check = Checks("finetune", self)
        check.at_least(0, "lora_rank")
        check.that("lora_rank", self.lora_rank <= MAX_LORA_RANK, f"The limit is {MAX_LORA_RANK:,}.")
        check.positive("lora_alpha")
        for key, is_set in [
            ("lora_alpha", self.lora_alpha),
            ("lora_targets", self.lora_targets != ["*"]),
        ]:
            check.that(key, self.lora_rank > 0 or not is_set, "Also set finetune.lora_rank.")
        check.that(
            "new_vocabulary",
            not (self.new_vocabulary and self.add_tokens),
            "It replaces the vocabulary that you ask to add to. Choose one of the two.",
        )

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0


@dataclass
class ClusterConfig:
    """What each job asks of SLURM. None leaves the choice to the cluster."""

    name: str = "local"
    nodes: int = 1
    gpus_per_node: int = 0
    cpus_per_task: int | None = None
    memory_gb: int | None = setting(None, Role.BOOKKEEPING)
    minutes: int = setting(240, Role.BOOKKEEPING)
    partition: str | None = setting(None, Role.BOOKKEEPING)
    account: str | None = setting(None, Role.BOOKKEEPING)
    container: str | None = None

    def __post_init__(self) -> None:
        check = Checks("cluster", self)
        check.one_of("name", ("local", "slurm"))
        check.at_least(1, "nodes", "cpus_per_task", "memory_gb")
        check.that("nodes", self.nodes <= MAX_NODES, f"The limit is {MAX_NODES:,}.")
        check.that(
            "gpus_per_node", self.gpus_per_node <= MAX_PROCESSES, f"The limit is {MAX_PROCESSES:,}."
        )
        check.at_least(2, "minutes")
        check.at_least(0, "gpus_per_node")
        check.that(
            "nodes",
            self.nodes == 1 or self.name == "slurm",
            "Add cluster=slurm, or start the nodes yourself with torchrun or srun.",
        )


@dataclass
class WandbConfig:
    """Where in Weights & Biases a run's metrics go."""

    mode: str = "auto"
    # None is the project in wandb's own settings, or else "mtgraph".
    project: str | None = None
    entity: str | None = None
    log_model: bool = False

    def __post_init__(self) -> None:
        Checks("wandb", self).one_of("mode", ("auto", "online", "offline", "disabled"))
