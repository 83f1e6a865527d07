"""How a model is trained, where, and who is told about it."""

from dataclasses import dataclass, field
from typing import Any

from mtgraph.config.checks import Checks, Role, setting
from mtgraph.errors import suggest

BACKENDS = ("auto", "dgl", "torch", "sdpa", "numba", "triton", "tiles")
MAX_PROCESSES, MAX_NODES, MAX_LORA_RANK = 1024, 10_000, 4096
METRICS = ("bleu", "chrf", "chrf++", "bleu+chrf", "ter", "comet")


def metric_problem(name: str) -> str | None:
    """The remedy, if this cannot be a metric's name."""
    is_possible = name in METRICS or name.startswith("comet:") or "." in name
    return None if is_possible else f"{suggest(name, METRICS)} Your own is named module.function."


@dataclass
class OptimizerConfig:
    """The update rule and its learning-rate schedule."""

    # `noam` (Adam), `lamb` or `muon`. `optimizer=NAME` sets it, with values that suit it.
    name: str = "noam"
    # Without a `peak_rate`, the peak is factor / sqrt(model.dim * warmup_steps).
    factor: float = 1.0
    peak_rate: float | None = None  # The highest learning rate.
    warmup_steps: int = 4000  # Steps of linear rise to the peak.
    hold_steps: int = 0  # Steps at the peak before the decay.
    # null decays by the inverse square root. A power decays to zero; 1 is linear.
    decay_power: float | None = None
    # Where that decay to zero, and the run, ends. By default where `trainer.max_steps` or
    # `trainer.max_epochs` does, so raising those stretches the rest of the decay.
    decay_steps: int | None = setting(None, Role.NUMERICS)
    beta1: float = 0.9  # The decay of the gradient's running mean, in Adam and LAMB.
    beta2: float = 0.98  # The decay of its running square.
    epsilon: float = 1e-9  # Added to the denominator of their update.
    # Decoupled. Only the layers' matrices decay: no embeddings, norms or edge-type tables.
    weight_decay: float = 0.0
    # Added to every gradient after clipping, times the weight: torch.optim.Adam's weight decay.
    l2: float = 0.0
    # Where a config file holds `optimizer._target_` and its settings, in place of `name`.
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

    # Training ends at the first of this and the next three limits. null removes a limit.
    max_steps: int | None = setting(100_000, Role.RESOURCES)
    max_epochs: int | None = setting(None, Role.RESOURCES)  # Passes over the training data.
    # Time in the training loop, with its evaluations and saves, over all resumes.
    max_minutes: float | None = setting(None, Role.RESOURCES)
    patience: int | None = setting(None, Role.RESOURCES)  # Evaluations in a row without a new best.

    # Target tokens a step, over all processes: a random sample of windows, with no padding.
    batch_tokens: int = 4096
    # Target tokens a forward pass. It sets the memory used and how many processes have work. It
    # changes the dropout masks, but not the batches. A larger window goes alone.
    micro_batch_tokens: int = setting(2048, Role.RESOURCES)
    label_smoothing: float = 0.1  # The share of probability that is spread over the other tokens.
    clip_norm: float | None = 2.0  # The ceiling on the gradient's norm.
    # Also clip to this percentile of the last 1,000 norms, once there are 10.
    clip_percentile: float | None = None
    # Score and save a running average of the weights, which moves by min(1, 10 / step).
    ema: bool = False
    # R-Drop: two passes with different dropout, and this weight on the mean of their two KL
    # divergences. A step takes over twice as long.
    r_drop: float = 0.0
    # The chance that a source piece is split into the two it was merged from, drawn anew each
    # epoch. Not with an imported tokenizer.
    subword_sampling: float = 0.0
    # This share of source tokens gets a zero embedding, so that the model must look at their
    # context (Fernandes et al. 2021). A graph that reads the text still sees them.
    word_masking: float = 0.0

    # The weight of the loss on a window's context sentences (Lupo et al. 2022). No count of tokens
    # or dev score includes them. This and the next three need `dataset.context`.
    context_weight: float = 0.0
    # Each epoch draws the windows' sizes anew, from this up to `dataset.context`. Each doubling of
    # the size gets about as much of the text.
    min_context: int | None = None
    sentence_share: float = 0.0  # Each epoch also trains on this share of the sentences alone.
    # Without `init_from`, this share of the steps, epochs or minutes trains on single sentences
    # first, or less if `patience` runs out. The best dev score is then forgotten.
    sentence_phase: float = 0.0

    log_every: int = setting(100, Role.BOOKKEEPING)  # Steps between rows of training metrics.
    eval_every: int = setting(1000, Role.RESOURCES)  # Steps between scores on the dev set.
    # Dev scores take only about this many evenly spread sentences of each direction. null is all.
    eval_sentences: int | None = None
    # The metric that picks the best checkpoint, and that a sweep's job returns.
    best_metric: str = "bleu"
    # Steps between checkpoints. A new best, a signal and the end also save one.
    save_every: int = setting(1000, Role.RESOURCES)
    # The longest time without a checkpoint.
    save_minutes: float | None = setting(15.0, Role.RESOURCES)
    # Checkpoints in the final average. Only the last and those of `save_every` count, so an
    # interruption cannot change the model.
    average_last: int = setting(5, Role.SCORING)
    # Checkpoints of `save_every` to keep, besides the best and the newest. null keeps as many as
    # `average_last` needs, and at least two.
    keep_last: int | None = setting(None, Role.RESOURCES)

    # Processes on each node. null is one for each visible GPU, or one without any.
    nproc: int | None = setting(None, Role.RESOURCES)
    # `fsdp` divides the weights, gradients and optimizer state among the processes. With `none`,
    # each holds a whole copy. `auto` shards only where a whole copy would not fit.
    sharding: str = setting("auto", Role.RESOURCES)
    # Processes that share one copy, such as those of a node. null is all of them, or under `auto`
    # those of a node if that fits.
    shard_size: int | None = setting(None, Role.RESOURCES)
    # `fp32`, `bf16` or `fp16`; the weights stay in fp32. `auto` is bf16 with TF32 on GPUs from
    # Ampere on, and bf16 matmuls on AMD processors from Zen 4 on (from a width of 128, without
    # `compile`); else fp32. A resumed run keeps its own. fp16 scales the loss.
    precision: str = setting("auto", Role.NUMERICS)
    # The attention back end: `auto`, `dgl`, `torch`, `sdpa`, `numba`, `triton` or `tiles`.
    attention: str = setting("auto", Role.RESOURCES)
    recompute: bool = setting(False, Role.RESOURCES)  # Activation checkpointing, a layer at a time.
    # `torch.compile` on each layer. null tries it on a GPU from a width of 1,024, and keeps it if
    # it is faster. On a CPU it needs a C++ compiler, and is slower than our kernels.
    compile: bool | None = setting(None, Role.RESOURCES)
    # torch's deterministic algorithms, for repeatable runs on GPUs. CPU runs need none.
    deterministic: bool = setting(False, Role.RESOURCES)
    # Also write metrics to `tensorboard/` in the run. Needs `pip install tensorboard`.
    tensorboard: bool = setting(False, Role.BOOKKEEPING)

    def __post_init__(self) -> None:
        check = Checks("trainer", self)
        check.at_least(1, "max_steps", "max_epochs", "patience", "nproc", "shard_size")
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
        check.one_of("sharding", ("auto", "none", "fsdp"))
        problem = metric_problem(self.best_metric)
        check.that("best_metric", not problem, str(problem))


@dataclass
class FinetuneConfig:
    """Which weights of the init_from model learn, and what becomes of its vocabulary."""

    # Shell patterns of weights that do not train, over the names that `mtgraph inspect` shows.
    freeze: list[str] = field(default_factory=list)
    lora_rank: int = 0  # The rank of LoRA (Hu et al. 2021), up to 4,096. 0 is no LoRA.
    # LoRA's update is multiplied by alpha / rank. null is twice the rank.
    lora_alpha: float | None = None
    # Patterns of the matrices that get LoRA, such as `[*.qkv,*.query]`. Queries, keys and values
    # are one matrix.
    lora_targets: list[str] = field(default_factory=lambda: ["*"])
    # Your own tokens, such as `['<br>']`: up to 100,000, each of up to 100 characters, no spaces.
    add_tokens: list[str] = field(default_factory=list)
    # Add the characters of the training corpus that a pretrained vocabulary would lose.
    add_characters: bool = True
    # Learn `dataset.vocab_size` tokens anew. Each starts as the mean of the old ones that spell it.
    new_vocabulary: bool = False
    # A decoder-only model's whole prompt, as in `import --prompt`. null keeps the model's.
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
    """What each job asks of SLURM. null leaves the choice to the cluster."""

    name: str = "local"  # `local` or `slurm`. `cluster=NAME` sets it.
    nodes: int = 1  # Machines for each job, up to 10,000.
    # Each GPU gets one process. Without GPUs, `trainer.nproc` gives the processes on a node.
    gpus_per_node: int = 0
    # Cores for each process. null is 4 with a GPU, and otherwise SLURM's choice.
    cpus_per_task: int | None = None
    memory_gb: int | None = setting(None, Role.BOOKKEEPING)  # Memory on each node.
    # The time limit. Two minutes before it, the job saves and requeues, as often as it takes.
    minutes: int = setting(240, Role.BOOKKEEPING)
    partition: str | None = setting(None, Role.BOOKKEEPING)  # SLURM's partition.
    account: str | None = setting(None, Role.BOOKKEEPING)  # SLURM's account.
    # An image whose `python` has mtgraph. Apptainer runs a `.sif` file, and pyxis anything else.
    # The working, run, cache and corpus folders are mounted.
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

    # `online`, `offline` or `disabled`. `auto` obeys `WANDB_MODE` and wandb's own settings, and is
    # otherwise online only if you are logged in. It never prompts.
    mode: str = "auto"
    project: str | None = None  # null is the project in wandb's own settings, or else `mtgraph`.
    entity: str | None = None  # The team or user. null is that of wandb's own settings.
    log_model: bool = False  # Upload the final `model/` as an artifact.

    def __post_init__(self) -> None:
        Checks("wandb", self).one_of("mode", ("auto", "online", "offline", "disabled"))
