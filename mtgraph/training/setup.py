"""From a config to a Trainer: at the run's latest whole checkpoint, or else at its start."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from mtgraph import migrations
from mtgraph.accelerate import accelerate
from mtgraph.config.model import RECALL
from mtgraph.config.run import Job, RunConfig
from mtgraph.data.joined import sampled
from mtgraph.data.prepare import PreparedData, prepare
from mtgraph.data.recall import Recall, with_recall
from mtgraph.data.sampler import BatchPlan
from mtgraph.data.windows import NO_LIMIT, window_ranges
from mtgraph.decoding.layer_checks import VOCABULARY, check_layers
from mtgraph.distributed.sharding import Sharding
from mtgraph.distributed.signals import Signals
from mtgraph.distributed.world import World
from mtgraph.errors import UserError
from mtgraph.graphs.dgl_import import import_dgl
from mtgraph.graphs.topology import Topology
from mtgraph.kernels.triton.trial import use_local_caches
from mtgraph.model import stored, weights
from mtgraph.model.folder import find_model, read_description
from mtgraph.model.tensor_files import Weights
from mtgraph.model.transformer import Transformer
from mtgraph.redaction import redacted
from mtgraph.runs import checkpoints, resume
from mtgraph.tokenizers.sampling import SubwordSampler
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.training import casting, fine_tuning, footprint
from mtgraph.training.compiling import compile_layers
from mtgraph.training.loader import Loader
from mtgraph.training.objective import check_loss, loss_target
from mtgraph.training.optimizers import check_optimizer, optimizer_target, schedule_target
from mtgraph.training.precision import choose_precision
from mtgraph.training.state import TrainingState
from mtgraph.training.trainer import Trainer
from mtgraph.translation.characters import has_letters
from mtgraph.translation.pieces import longest_whole_line

log = logging.getLogger(__name__)
T = TypeVar("T")
SAMPLED_LINES = 5000


class Start(NamedTuple):
    """Where training starts. The network is on the meta device, unless it has a user's layers.

    weights: what it loads. Any others are drawn.
    facts: the FACTS, context and constants of the model to save.
    """

    data: PreparedData
    network: Transformer
    weights: Weights
    identity: dict[str, Any]
    facts: dict[str, Any]


def set_up(config: RunConfig, world: World, signals: Signals, job: Job | None = None) -> Trainer:
    job, run_dir = job or Job(), Path(config.run_dir)
    check_parts(config)
    if world.device.type == "cuda":
        use_local_caches()  # Before FSDP imports torch's compiler, which would choose its own.
    found = world.on_rank_zero(lambda: str(resume.find_checkpoint(run_dir) or ""))
    checkpoint = Path(found) if found else None
    start = _resume(config, world, checkpoint) if checkpoint else _begin(config, world, job)
    start, loader = _with_loader(config, start, world)
    data, network, _, identity, facts = start
    trainer, dataset = config.trainer, config.dataset
    whole, data = len(data.dev), replace(data, dev=sampled(data.dev, trainer.eval_sentences))
    if len(data.dev) < whole:
        log.info(
            f"Dev scores are of {len(data.dev):,} of the {whole:,} dev sentences. For all, set "
            "trainer.eval_sentences=null."
        )
    if config.loss:
        check_loss(config, len(data.subwords.target))
    precision = choose_precision(config, world, checkpoint)
    trainer.precision = precision.name  # So config.yaml says what `auto` came to.
    estimator = _estimator(config, loader, footprint.hardware_of(world, precision))
    size = footprint.choose_sharding(estimator)
    estimate = sum(estimator.footprint(size))
    state = TrainingState(config, network, _fill(config, start, world, size))
    if checkpoint:
        state.load(checkpoint)
    compile_layers(network, trainer, world.device)
    languages = dataset.source_lang, dataset.target_lang
    model = stored.TranslationModel(
        network, data.subwords, *languages, decoding=config.decoding, **facts
    )
    model.overlap = dataset.overlap
    record = {
        "identity": identity,
        "inherited": redacted(job.inherited),
        "precision": vars(precision),
    }
    result = Trainer(config, data, state, model, loader, record, signals, precision, int(estimate))
    progress = state.progress
    if progress.step_in_epoch:
        place = progress.epoch, progress.step_in_epoch, len(loader.plan.epoch(progress.epoch))
        progress.epoch, progress.step_in_epoch = migrations.place_in_data(*place)
    world.on_rank_zero(lambda: checkpoints.set_aside_after(run_dir, checkpoint))
    return result


def dry_run(config: RunConfig, hardware: footprint.Hardware) -> footprint.Estimator:
    """Of a new run, with no weight loaded."""
    check_parts(config)
    _, loader = _with_loader(config, _begin(config, World(), Job()), World())
    return _estimator(config, loader, hardware)


def check_parts(config: RunConfig) -> None:
    """Import and try the code that the config names, and write its default settings into it."""
    if config.trainer.sharding == "fsdp" and (obstacle := footprint.why_no_sharding(config)):
        raise UserError(
            f"{obstacle[0]}, so trainer.sharding=fsdp cannot be used. Use {obstacle[1]}."
        )
    if config.trainer.attention == "dgl":
        import_dgl()
    topology = Topology(config.graph)
    topology.check()
    config.graph = topology.config
    config.loss = config.loss and loss_target(config.loss).config
    config.schedule = config.schedule and schedule_target(config.schedule).config
    if custom := config.optimizer.custom:
        config.optimizer.custom = optimizer_target(custom).config
        check_optimizer(config.optimizer)
    if config.model.targets:
        _check_rebuilding(config, topology)
    check_layers(config.model, topology)


def _check_rebuilding(config: RunConfig, topology: Topology) -> None:
    twins = []
    for _ in range(2):
        with weights.rebuilding(config.model, config.seed):
            twins.append(Transformer(config.model, topology, VOCABULARY, VOCABULARY))
    if name := weights.first_difference(*twins):
        raise UserError(
            f"{name} is different each time that your layer is built, so a stored model would get "
            "another. Seed its generator, or make it a persistent buffer."
        )


def _begin(config: RunConfig, world: World, job: Job) -> Start:
    initial = None
    if config.init_from:
        read = partial(fine_tuning.read_initial_model, config, check=world.is_rank_zero)
        initial = _rank_zero_first(world, read)
        # Only a pretrained model's weights tell which of its tables are tied.
        job.inherited["model.tie"] = initial.description["model"]["tie"]
        config.model = replace(config.model, tie=job.inherited["model.tie"])
    data = _prepare(config, world, initial.subwords if initial else None)
    constants = _initial_constants(config, initial.description) if initial else {}
    network, constants = _first_network(config, data.subwords, constants)
    if config.model.absolute_positions == "learned":
        _check_positions(config, data, network)
    loaded, fresh = fine_tuning.fitting_weights(initial, network) if initial else ({}, set())
    _freeze(network, fine_tuning.frozen_names(config.finetune, network, fresh), loaded)
    facts = _facts(config, data, initial.description if initial else None)
    facts |= {"seed": config.seed, "constants": constants, "context": config.dataset.context}
    # A language model reads documents untuned. A corpus without any is no wish to end that.
    is_open = not (config.dataset.context or "dataset.context" in job.chosen)
    has_documents = any(split and split.has_documents for split in (data.dev, data.test))
    if initial and not config.model.encoder_layers and is_open and not has_documents:
        facts["context"] = initial.description["context"]
    return Start(data, network, loaded, resume.identity_of(config, data), facts)


def _resume(config: RunConfig, world: World, checkpoint: Path) -> Start:
    record = checkpoints.read_record(checkpoint)
    identity, subwords = record["identity"], Subwords.load(checkpoint)
    is_borrowed = identity["init_from"] or identity.get(resume.VOCABULARY_SOURCE)
    data = _prepare(config, world, subwords if is_borrowed else None)
    wanted = resume.identity_of(config, data)
    is_relearnt = data.subwords.fingerprint != subwords.fingerprint
    if is_relearnt and resume.has_same_sources(identity, wanted):
        # A new cache, and a sentencepiece that learns other pieces. The model needs its own.
        data = _prepare(config, world, subwords)
        wanted[resume.FINGERPRINT] = identity[resume.FINGERPRINT]
    resume.check_resumable(Path(config.run_dir), identity, wanted)
    description = read_description(checkpoint)
    constants = stored.read_constants(checkpoint, description)
    network, constants = _first_network(config, data.subwords, constants)
    frozen = stored.open_frozen(checkpoint, description, check=world.is_rank_zero)
    _freeze(network, set(frozen), frozen)
    loaded = stored.open_unmerged(checkpoint, description, check=False)
    if loaded.keys() != network.state_dict().keys():
        name = min(loaded.keys() ^ network.state_dict().keys())
        raise UserError(f"Only one of {checkpoint} and your layers has {name}. Restore the code.")
    migrations.warn_of_misread_pairs(record, data.turned)
    facts = {name: description[name] for name in stored.FACTS}
    facts |= {"seed": config.seed, "constants": constants}
    facts["context"] = config.dataset.context or description["context"]
    return Start(data, network, loaded, wanted, facts)


def _with_loader(config: RunConfig, start: Start, world: World) -> tuple[Start, Loader]:
    trainer, dataset, data = config.trainer, config.dataset, start.data
    sizes, rate = [trainer.batch_tokens, trainer.micro_batch_tokens], trainer.subword_sampling
    if config.graph["_target_"] == RECALL:
        recall = Recall.of(config.graph)
        data, memories = with_recall(data, recall, dataset.directions, Path(config.cache_dir))
        start.facts.update(context=NO_LIMIT, memories=memories)
        # The plan counts a window's own sentence alone.
        sizes = [-(-size // (1 + recall.matches + recall.before // 2)) for size in sizes]
    drawn = trainer.min_context, trainer.sentence_share
    step, micro = sizes
    plan = BatchPlan(data.train, dataset.context, step, micro, config.seed, dataset.overlap, *drawn)
    sampler = SubwordSampler(data.subwords.source, rate) if rate else None
    loader = Loader(data.train, plan, start.network, data.subwords.framing, world, trainer, sampler)
    return start._replace(data=data), loader


def _estimator(
    config: RunConfig, loader: Loader, hardware: footprint.Hardware
) -> footprint.Estimator:
    first = next(replace(loader, world=World()).shards(0, 0))
    batches = [micro_batch.batch for micro_batch in first.micro_batches]
    return footprint.Estimator(config, loader.network, batches, hardware)


def _fill(config: RunConfig, start: Start, world: World, size: int) -> Sharding:
    """Give each rank its rows of the first weights, with at most one whole layer at a time."""
    network, sharding = start.network, Sharding(world) if size == 1 else _fsdp(world, size)
    if size > 1:
        casting.cast_at_each_use(network)
    if config.model.targets:  # It has been drawn, and a user's layer may load in a way of its own.
        network.load_state_dict({name: w[...] for name, w in start.weights.items()}, strict=False)
    sharding.place(network)
    if not config.model.targets:
        if network.state_dict().keys() - start.weights.keys():
            layers = iter([*network.encoder_layers, *network.decoder_layers])
            take = weights.layer_by_layer(lambda new: sharding.load(next(layers), new.state_dict()))
            with weights.drawing(config.seed), take:
                rest = _build(config, start.data.subwords, network.topology).state_dict()
            sharding.load(network, {name: w for name, w in rest.items() if not w.is_meta})
        sharding.load(network, start.weights)
    own = network.state_dict(keep_vars=True).values()
    sharding.replicas.broadcast(sharding.local(weight).detach() for weight in own)
    return sharding


def _fsdp(world: World, size: int) -> Sharding:
    from mtgraph.distributed.fsdp import Fsdp  # It takes seconds.

    return Fsdp(world, size)


def _check_positions(config: RunConfig, data: PreparedData, network: Transformer) -> None:
    """The longest windows must fit a learned table, or the run would fail when it came to them."""
    dataset, framing, rows = config.dataset, data.subwords.framing, config.model.max_positions
    more = framing.between(config.model.running_text)
    for split in data.train, data.dev:
        lengths = split.source.lengths, split.target.lengths
        spans = window_ranges(lengths[0], split.document_starts, dataset.context, dataset.overlap)
        longest = [spans[:, 2].searchsorted(lengths[1].argmax(), "right")]
        for own, specials in zip(lengths, more, strict=True):
            offsets = np.append(0, np.cumsum(own + specials))
            longest.append((offsets[spans[:, 2]] - offsets[spans[:, 0]]).argmax())
        batch = network.batch(split.windows(spans[longest]), framing)
        needed = max(int(side.positions.max()) + 1 for side in (batch.source, batch.target) if side)
        if config.graph["_target_"] == RECALL:
            needed *= 1 + config.graph["matches"] + config.graph["before"]
        if needed > rows:
            remedy = "Lower dataset.context" if dataset.context else "Lower dataset.max_length"
            if split is data.dev and not dataset.context:
                remedy = "Split the longest lines of the dev set"
            raise UserError(
                f"This model has a table of {rows:,} positions, and the longest "
                f"{'window' if dataset.context else 'sentence'} needs {needed:,}. {remedy}."
            )


def _initial_constants(config: RunConfig, parent: dict[str, Any]) -> dict[str, Tensor]:
    """Those of init_from, for each side that keeps its layer."""
    if not parent.get("has_constants"):
        return {}
    constants = stored.read_constants(find_model(Path(str(config.init_from))), parent)
    own = redacted({"model": asdict(config.model)})["model"]
    sides = tuple(
        side
        for side in ("encoder", "decoder")
        if (own[f"{side}_layer"] or {}).items() <= (parent["model"][f"{side}_layer"] or {}).items()
    )
    return {name: tensor for name, tensor in constants.items() if name.startswith(sides)}


def _first_network(
    config: RunConfig, subwords: Subwords, constants: dict[str, Tensor]
) -> tuple[Transformer, dict[str, Tensor]]:
    """The network to train, with those of `constants` that fit it, and all of its constants."""
    topology = Topology(config.graph, subwords.source)
    if not config.model.targets:
        with weights.uninitialized(), weights.layer_by_layer():
            network = _build(config, subwords, topology)
        for weight in network.parameters():
            weights.empty(weight, "meta")
        return network, {}
    with weights.drawing(config.seed):
        network = _build(config, subwords, topology)
    weights.load_constants(network, constants)
    return network, weights.constants_of(network)


def _build(config: RunConfig, subwords: Subwords, topology: Topology) -> Transformer:
    sizes, trainer = (len(subwords.source), len(subwords.target)), config.trainer
    network = Transformer(config.model, topology, *sizes, trainer.attention, trainer.recompute)
    if config.finetune.lora_rank:
        fine_tuning.add_lora(config.finetune, network)
    return accelerate(network)


def _freeze(network: Transformer, names: set[str], loaded: Weights) -> None:
    for name in names:
        network.get_parameter(name).requires_grad_(False)
    casting.keep_frozen_half(network, loaded)


def _facts(config: RunConfig, data: PreparedData, parent: dict[str, Any] | None) -> dict[str, Any]:
    """What the training lines are like, which decides how the model reads unusual input."""
    source = data.train.source
    sample = range(0, len(source), -(-len(source) // SAMPLED_LINES))
    lines = data.subwords.source.decode([source[index].tolist() for index in sample])
    longest: int | None = longest_whole_line(lines, source.lengths)
    letterless = sum(not has_letters(line) for line in lines) > len(lines) / 10
    if parent:
        known = parent.get("sentence_tokens")
        if known is None and data.subwords.is_prompted:
            known = 0  # It learns to stop where the lines of its corpus do.
        longest = None if known is None else max(known, longest or 0)
    return {
        "sentence_tokens": longest,
        "reads_letterless": letterless,
        "origin": parent and parent.get("origin"),
        "annotations": data.train.annotation_kinds or None,
        "parser": config.dataset.parser if data.train.annotation_kinds else None,
        "pairs": list(map(str, data.by_direction)) or None,
    }


def _prepare(config: RunConfig, world: World, subwords: Subwords | None) -> PreparedData:
    annotated = Topology(config.graph).reads_annotations
    data = _rank_zero_first(
        world, lambda: prepare(config.dataset, Path(config.cache_dir), subwords, annotated)
    )
    if data.fingerprint != world.on_rank_zero(lambda: data.fingerprint):
        raise UserError(
            f"Rank {world.rank} reads other data than rank 0. Put dataset.path and cache_dir on "
            "a file system that all nodes share."
        )
    return data


def _rank_zero_first(world: World, fetch: Callable[[], T]) -> T:
    """So that the other ranks find a shared cache filled."""
    early = [fetch()] if world.is_rank_zero else []
    world.gather(None)
    return early[0] if early else fetch()
