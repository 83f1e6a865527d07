"""The defaults that init_from brings: the model's shape and graph, and a fine-tuning schedule.

They take the place of the dataset's defaults. What the command, an experiment or a config file
of the user's says still wins.
"""

import logging
import posixpath
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig

from mtgraph import storage
from mtgraph.cli.hydra.overrides import key_of
from mtgraph.config.model import COMPLETE, RECALL, WITHOUT_SPANS, ModelConfig
from mtgraph.config.run import HUB_PREFIX, RunConfig, dotted
from mtgraph.errors import UserError
from mtgraph.families import family_of
from mtgraph.model.folder import CONFIG, find_model, read_description

log = logging.getLogger(__name__)
# Of the rate at which the same model would be trained from scratch (Bao et al. 2021).
OWN_RATE_SHARE = 0.2
LORA_RATE_FACTOR = 4
WARMUP_STEPS, HOLD_STEPS, PRETRAINED_EPOCHS = 20, 480, 5
# A language model's rate falls with the weights in its layers: 4e-4 for 135M, and 1e-5 from 4B on.
RATE_TIMES_WEIGHTS, LEAST_RATE, MOST_RATE, MOST_LORA_RATE = 4e4, 1e-5, 5e-4, 2e-3
# Its batches are small, since a target token comes with several of prompt and source.
LANGUAGE_MODEL_RECIPE = {
    "trainer.batch_tokens": 256,
    "trainer.micro_batch_tokens": 160,
    "trainer.label_smoothing": 0.0,
    "trainer.clip_norm": 1.0,
    "trainer.log_every": 10,
    "trainer.eval_every": 500,
    "trainer.eval_sentences": 200,
    "trainer.save_every": 500,
    "trainer.save_minutes": 5.0,
    "trainer.average_last": 1,
}
LANGUAGE_MODEL_WARMUP, LANGUAGE_MODEL_HOLD, LANGUAGE_MODEL_EPOCHS, CPU_STEPS = 10, 40, 2, 150
# For a loss on whole translations, whose passes hold each sentence several times.
SEQUENCE_RECIPE = {
    "trainer.batch_tokens": 1024,
    "trainer.micro_batch_tokens": 256,
    "trainer.log_every": 10,
    "trainer.eval_every": 50,
    "trainer.save_every": 50,
    "trainer.average_last": 1,
}
SEQUENCE_STEPS, SEQUENCE_RATE_SHARE = 500, 0.1
MOST_AVERAGED_WEIGHTS = 10**9  # A running average is a second copy, in memory and on disk.
LIMITS = {"trainer.max_steps", "trainer.max_epochs", "trainer.max_minutes"}
# These may differ from those of init_from, as may every dropout.
READING = ("spans", "running_text", "target_context", "cross_context")
CHANGEABLE = ("positions", "absolute", "relative", "encoder_layer", "decoder_layer", *READING)


def explicit_keys(hydra: DictConfig, our_folder: Path) -> set[str]:
    """The dotted keys and the groups that the user chose. `hydra` is Hydra's own config.

    They are those typed, those of an experiment, and those of the user's own files.
    """
    keys = {key_of(override) for override in hydra.overrides.task}
    folders = [Path(s.path) for s in hydra.runtime.config_sources if s.schema == "file"]
    chosen = [f"{group}/{name}" for group, name in hydra.runtime.choices.items() if name]
    waiting = [str(hydra.job.config_name), *chosen]
    while waiting:
        name = waiting.pop().removesuffix(".yaml")
        paths = [folder / f"{name}.yaml" for folder in folders]
        path, group = next(filter(Path.is_file, paths), None), name.rpartition("/")[0]
        is_default = group == "dataset" or (path and path.is_relative_to(our_folder))
        if path is None or (is_default and group != "experiment"):
            continue
        text = path.read_text("utf-8-sig")
        content = yaml.safe_load(text) or {}
        for entry in content.pop("defaults", []):
            if isinstance(entry, dict):
                keys |= {key.split()[-1].lstrip("/") for key in entry if "override" in key}
            else:
                waiting.append(posixpath.join(group, entry).lstrip("/"))
        is_global = "@package _global_" in text or not group
        keys |= dotted(content if is_global else {group: content}).keys()
    return keys


def describe_start(init_from: str) -> dict[str, Any]:
    """The init_from model as its config.json describes it. No weights are read."""
    if init_from.startswith(HUB_PREFIX):
        from mtgraph.convert.importing import describe
        from mtgraph.training.fine_tuning import hub_name

        model, graph, decoding, origin = describe(*hub_name(init_from))
        return {
            "model": asdict(model),
            "graph": graph,
            "decoding": asdict(decoding),
            "origin": origin,
        }
    folder = find_model(Path(init_from))
    start, path = read_description(folder), folder / CONFIG
    try:
        return start | {"model": asdict(ModelConfig(**start["model"])), "graph": {**start["graph"]}}
    except (KeyError, TypeError):
        raise storage.DamagedError(f"{path} is damaged. Restore it from a copy.") from None


def inherited_defaults(
    start: dict[str, Any], config: RunConfig, explicit: set[str]
) -> dict[str, Any]:
    """By dotted key. `config` is the run as it would be without them."""
    from mtgraph.graphs.parts import name_of

    defaults = dotted({"model": start["model"], "decoding": start["decoding"]})
    del defaults["decoding.batch_tokens"]  # It suits a machine, not a model.
    for key in ("model.encoder_layer", "model.decoder_layer"):
        layer, chosen = defaults.pop(key), getattr(config.model, key.removeprefix("model."))
        if layer and not chosen:
            raise UserError(
                f"init_from={config.init_from} uses the layer {layer['_target_']}. If you trust "
                f"that code, add {key}._target_={layer['_target_']}."
            )
        if layer and chosen.get("_target_") == layer["_target_"]:
            defaults |= {f"{key}.{name}": value for name, value in layer.items()}
    if start["model"]["tie"] in ("all", "inputs"):
        defaults["dataset.joint_vocab"] = True
    languages = {f"dataset.{key}": start.get(key) for key in ("source_lang", "target_lang")}
    is_open = not explicit & {*languages} and not config.dataset.pairs
    if config.dataset.name == "custom" and all(languages.values()) and is_open:
        defaults |= languages | ({"dataset.pairs": start["pairs"]} if start.get("pairs") else {})
    graph = _graph(start["graph"], config, explicit)
    before, now = start["graph"]["_target_"], graph.get("graph._target_", config.graph["_target_"])
    family = family_of(start.get("origin"))
    # Such a model has never learnt what a span's state means. A user's graph may want it to.
    if (
        {*name_of(start["graph"]).split("+")} <= WITHOUT_SPANS
        and (now != before or (not graph and name_of(config.graph) != name_of(start["graph"])))
        and (family or now.startswith("mtgraph."))
    ):
        defaults["model.spans"] = "pooled"
    if now == RECALL and family and start["model"]["encoder_layers"]:
        defaults["model.running_text"] = True  # It has never seen an end token in mid-text.
    settings = family.graph_settings(ModelConfig(**start["model"])) if family else {}
    if before in COMPLETE:
        settings = {"max_distance": start["graph"]["max_distance"]}
    if settings and now in COMPLETE and not graph:
        graph = dotted({"graph": {"_target_": now, **settings}})
    schedule = _schedule(start, config, explicit)
    if config.loss:
        from mtgraph.training.objective import is_sequence_level

        schedule |= _sequence_recipe(schedule, explicit) if is_sequence_level(config) else {}
    return defaults | graph | schedule


def apply_defaults(settings: dict[str, Any], defaults: dict[str, Any], explicit: set[str]) -> None:
    """Write into a composed config those of `defaults` that the user did not choose."""
    # model=tiny names a shape, and says nothing of how spans and windows are read.
    shape = [key for key in defaults if key.startswith("model.") and key[6:] not in READING]
    chosen = shape * ("model" in explicit)
    chosen += ["optimizer.name", "optimizer.weight_decay"] * ("optimizer" in explicit)
    graph, inherited = settings["graph"], defaults.get("graph._target_")
    if "graph._target_" in explicit:
        chosen += ["graph."] * (graph["_target_"] != inherited)
    elif "graph" in explicit:
        chosen += ["graph."] * (not graph["_target_"] == inherited in COMPLETE)
    elif inherited:
        typed = {key.split(".")[1] for key in explicit if key.startswith("graph.")}
        settings["graph"] = {key: graph[key] for key in graph if key in typed}
    for key, value in defaults.items():
        if key not in explicit and not key.startswith(tuple(chosen)):
            *sections, name = key.split(".")
            owner = reduce(lambda outer, section: outer.setdefault(section, {}), sections, settings)
            # A layer's setting has no default in the config, so one that is there was chosen.
            owner[name] = owner.get(name, value) if len(sections) > 1 else value


def check_shape(start: dict[str, Any], config: RunConfig) -> None:
    differences = [
        f"  model.{key} was {start['model'][key]}, and is now {value}\n"
        for key, value in asdict(config.model).items()
        if value != start["model"][key] and key not in CHANGEABLE and not key.endswith("dropout")
    ]
    if differences:
        raise UserError(
            f"init_from={config.init_from} is another kind of model:\n{''.join(differences)}"
            "Leave out model= and these keys. The shape comes from init_from."
        )


def note_other_graph(start: dict[str, Any], config: RunConfig, explicit: set[str]) -> None:
    from mtgraph.graphs.parts import name_of

    if explicit & {"graph", "graph._target_"}:
        return
    before, now = name_of(start["graph"]), name_of(config.graph)
    if before != now:
        key = "graph._target_" if "." in before and "+" not in before else "graph"
        log.warning(
            f"init_from uses the graph {before}, and this run {now}. To keep it, add "
            f"{key}={before}."
        )


def _graph(stored: dict[str, Any], config: RunConfig, explicit: set[str]) -> dict[str, Any]:
    from mtgraph.graphs.parts import UNION, outside_functions

    target, settings = stored["_target_"], dotted({"graph": stored})
    if target == UNION or target in COMPLETE:  # Such as graph.bpt.k, or a router's settings.
        settings = {key: value for key, value in dotted(settings).items() if key != "graph.router"}
    # Code that a stored model names is imported only if the user names it too.
    if untrusted := set(outside_functions(stored)) - set(config.targets):
        is_kept = config.graph["_target_"] == target or not explicit & {"graph", "graph._target_"}
        if (
            target in COMPLETE
            and is_kept
            and not explicit & {"graph.router", "graph.router._target_"}
        ):
            raise UserError(
                f"init_from={config.init_from} uses the router {min(untrusted)}. If you trust that "
                f"code, add graph=routed graph.router._target_={min(untrusted)}. For ours, add "
                "graph=routed graph.router=null."
            )
        return {}
    if "graph._target_" in explicit:
        return settings if config.graph.get("_target_") == target else {}
    if target == config.graph["_target_"] in COMPLETE:
        return settings  # Even after graph=dense, as its max_distance belongs to the model.
    # graph.k=2 cannot mean a stored `dense`, which has no k. It then means the dataset's graph.
    if "graph" in explicit or any(key.startswith("graph.") for key in explicit - settings.keys()):
        return {}
    return settings


def _schedule(start: dict[str, Any], config: RunConfig, explicit: set[str]) -> dict[str, Any]:
    optimizer, family = config.optimizer, family_of(start.get("origin"))
    defaults: dict[str, Any] = {}
    if family:
        if not family.smooths_labels:
            defaults["trainer.label_smoothing"] = 0.0
        epochs = config.trainer.max_epochs
        if epochs and not explicit & {"trainer.max_steps", "trainer.max_minutes"}:
            defaults["trainer.max_epochs"] = min(epochs, PRETRAINED_EPOCHS)
        if not explicit & {"optimizer", "optimizer.name"} and optimizer.name == "muon":
            # These models were trained with Adam or Adafactor, and are usually tuned with Adam.
            defaults |= {"optimizer.name": "noam", "optimizer.weight_decay": 0.0}
    is_language_model = family is not None and not start["model"]["encoder_layers"]
    if is_language_model:
        defaults |= _language_model_recipe(config, explicit)
        defaults["decoding.batch_tokens"] = start["decoding"]["batch_tokens"]  # Its cache is large.
        if ModelConfig(**start["model"]).parameter_count(0, 0) > MOST_AVERAGED_WEIGHTS:
            defaults["trainer.ema"] = False
    if "optimizer.factor" in explicit:  # Then the rate follows from it and the warm-up.
        return defaults
    if family and optimizer.name != "lamb":
        rate = family.fine_tuning_rate
    else:
        rate = OWN_RATE_SHARE * optimizer.peak(start["model"]["dim"])
    defaults["optimizer.peak_rate"] = rate * (LORA_RATE_FACTOR if config.finetune.lora_rank else 1)
    warmup, hold = WARMUP_STEPS, HOLD_STEPS
    if is_language_model and optimizer.name != "lamb":
        rate = RATE_TIMES_WEIGHTS / ModelConfig(**start["model"]).parameter_count(0, 0)
        rate = float(f"{min(max(rate, LEAST_RATE), MOST_RATE):.1g}")
        lora_rate = round(min(10 * rate, MOST_LORA_RATE), 6)
        defaults["optimizer.peak_rate"] = lora_rate if config.finetune.lora_rank else rate
        warmup, hold = LANGUAGE_MODEL_WARMUP, LANGUAGE_MODEL_HOLD
    if "optimizer.warmup_steps" not in explicit:
        defaults["optimizer.warmup_steps"] = min(optimizer.warmup_steps, warmup)
        defaults["optimizer.hold_steps"] = 0 if optimizer.decay_power else hold
    return defaults


def _sequence_recipe(usual: dict[str, Any], explicit: set[str]) -> dict[str, Any]:
    """A short, gentle run. `usual` is that for cross-entropy, whose smaller numbers stay."""
    recipe = SEQUENCE_RECIPE | ({} if explicit & LIMITS else {"trainer.max_steps": SEQUENCE_STEPS})
    recipe = {key: min(value, usual.get(key, value)) for key, value in recipe.items()}
    if rate := usual.get("optimizer.peak_rate"):
        return recipe | {"optimizer.peak_rate": float(f"{SEQUENCE_RATE_SHARE * rate:.2g}")}
    return recipe


def _language_model_recipe(config: RunConfig, explicit: set[str]) -> dict[str, Any]:
    import torch

    recipe = dict(LANGUAGE_MODEL_RECIPE)
    recipe["trainer.batch_tokens"] = max(recipe["trainer.batch_tokens"], 2 * config.dataset.context)
    if "trainer.batch_tokens" in explicit:
        recipe["trainer.micro_batch_tokens"] = min(config.trainer.micro_batch_tokens, 512)
    if not explicit & LIMITS:
        recipe["trainer.max_epochs"] = LANGUAGE_MODEL_EPOCHS
        # An epoch would take a CPU hours. The rate does not depend on where the run ends, so
        # these are the first steps of the same run, and it can go on from them.
        if config.cluster.name == "local" and not torch.cuda.device_count():
            recipe["trainer.max_steps"] = CPU_STEPS
    return recipe
