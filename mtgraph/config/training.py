"""How a model is trained, where, and who is told about it."""

from dataclasses import dataclass

from mtgraph.config.checks import Checks

BACKENDS = ("auto", "dgl", "torch", "sdpa", "numba", "triton")


@dataclass
class OptimizerConfig:
    name: str = "noam"
    # Noam's peak is factor / sqrt(model.dim * warmup_steps). A peak_rate takes its place.
    factor: float = 1.0
    peak_rate: float | None = None
    warmup_steps: int = 4000
    hold_steps: int = 0
    # None decays by the inverse square root. A power decays to zero at decay_steps, which
    # is by default where trainer.max_steps or trainer.max_epochs ends the run.
    decay_power: float | None = None
    decay_steps: int | None = None
    beta1: float = 0.9
    beta2: float = 0.98
    epsilon: float = 1e-9
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check = Checks("optimizer", self)
        check.one_of("name", ("noam", "lamb", "muon"))
        check.positive("factor", "peak_rate", "decay_power", "epsilon")
        check.at_least(1, "warmup_steps")
        check.at_least(0, "hold_steps", "weight_decay")
        check.at_least(self.warmup_steps + self.hold_steps + 1, "decay_steps")
        check.that(
            "decay_steps",
            self.decay_steps is None or self.decay_power is not None,
            "It ends a polynomial decay: also set optimizer.decay_power, to 1 for a linear one.",
        )
        check.fraction("beta1", "beta2")


@dataclass
class TrainerConfig:
    # Training ends at the first of these limits that is reached.
    max_steps: int | None = 100_000
    max_epochs: int | None = None
    max_minutes: float | None = None
    patience: int | None = None

    batch_tokens: int = 4096
    micro_batch_tokens: int = 2048
    label_smoothing: float = 0.1
    clip_norm: float | None = 2.0
    clip_percentile: float | None = None
    ema: bool = False
    r_drop: float = 0.0
    subword_sampling: float = 0.0

    log_every: int = 100
    eval_every: int = 1000
    save_every: int = 1000
    save_minutes: float | None = 15.0
    average_last: int = 5
    # None keeps as many as average_last needs, and at least two.
    keep_last: int | None = None

    # Processes on each node. None is one for each visible GPU, or one without any.
    nproc: int | None = None
    precision: str = "fp32"
    attention: str = "auto"
    recompute: bool = False
    compile: bool = False
    deterministic: bool = False
    tensorboard: bool = False

    def __post_init__(self) -> None:
        check = Checks("trainer", self)
        check.at_least(1, "max_steps", "max_epochs", "patience", "nproc")
        check.at_least(1, "batch_tokens", "micro_batch_tokens")
        check.at_least(1, "log_every", "eval_every", "save_every", "keep_last", "average_last")
        check.positive("max_minutes", "save_minutes", "clip_norm", "clip_percentile")
        check.that("clip_percentile", (self.clip_percentile or 0) <= 100, "Use 100 or less.")
        check.fraction("label_smoothing", "subword_sampling")
        check.at_least(0, "r_drop")
        check.one_of("precision", ("fp32", "bf16", "fp16"))
        check.one_of("attention", BACKENDS)


@dataclass
class ClusterConfig:
    """What each job asks of SLURM. None leaves the choice to the cluster."""

    name: str = "local"
    nodes: int = 1
    gpus_per_node: int = 0
    cpus_per_task: int | None = None
    memory_gb: int | None = None
    minutes: int = 240
    partition: str | None = None
    account: str | None = None
    container: str | None = None

    def __post_init__(self) -> None:
        check = Checks("cluster", self)
        check.one_of("name", ("local", "slurm"))
        check.at_least(1, "nodes", "cpus_per_task", "memory_gb")
        check.at_least(2, "minutes")
        check.at_least(0, "gpus_per_node")
        check.that(
            "nodes",
            self.nodes == 1 or self.name == "slurm",
            "Add cluster=slurm, or start the nodes yourself with torchrun or srun.",
        )


@dataclass
class WandbConfig:
    mode: str = "auto"
    project: str = "mtgraph"
    entity: str | None = None
    log_model: bool = False

    def __post_init__(self) -> None:
        Checks("wandb", self).one_of("mode", ("auto", "online", "offline", "disabled"))
