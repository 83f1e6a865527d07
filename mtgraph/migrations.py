"""The one place that knows what earlier releases stored. This needs no torch.

Each stored description, record, config, result and tensor file passes through one function here,
and leaves it as today's code would have written it. Its `format_version` stays.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import safetensors
import yaml

from mtgraph import storage
from mtgraph.families.bart import IMPOSSIBLE

log = logging.getLogger(__name__)

# Each config key that came after format 1, with the value that does what was done before it came.
# These are history: add a line with each new key, and never change one.
FORMER_VALUES: dict[str, Any] = {
    "dataset.pairs": [],
    "dataset.temperature": 5.0,
    "dataset.translator": None,
    "dataset.parser": None,
    "dataset.vocab_from": None,
    "dataset.overlap": 0.0,
    "dataset.blank_line_documents": False,
    "dataset.exclude_held_out": False,
    "model.spans": "learned",
    "model.running_text": False,
    "model.target_context": True,
    "model.cross_context": 0,
    "model.head_dim": None,
    "model.bias": False,
    "model.output_bias": False,
    "model.activation": "relu",
    "model.gated": False,
    "model.norm_type": "layer",
    "model.norm_eps": 1e-5,
    "model.embedding_norm": True,
    "model.scale_embedding": True,
    "model.scale_attention": True,
    "model.scale_output": False,
    "model.absolute": "sinusoids",
    "model.max_positions": 1024,
    "model.relative": "vectors",
    "model.buckets": 32,
    "model.bucket_distance": 128,
    "model.encoder_layer": None,
    "model.decoder_layer": None,
    "loss": None,
    "schedule": None,
    "optimizer.l2": 0.0,
    "optimizer.custom": None,
    "trainer.word_masking": 0.0,
    "trainer.context_weight": 0.0,
    "trainer.min_context": None,
    "trainer.sentence_share": 0.0,
    "trainer.sentence_phase": 0.0,
    "trainer.best_metric": "bleu",
    "finetune.freeze": [],
    "finetune.lora_rank": 0,
    "finetune.lora_alpha": None,
    "finetune.lora_targets": ["*"],
    "finetune.add_tokens": [],
    "finetune.add_characters": False,
    "finetune.new_vocabulary": False,
    "decoding.min_length": 0,
    "decoding.no_repeat_ngram": 0,
    "model.kv_heads": None,
    "model.layer_windows": [],
    "model.spare_last_bucket": True,
    "model.rotary_base": 10_000.0,
    "model.rotary_scaling": None,
    "model.local_rotary_base": None,
    "model.biases": [],
    "model.qk_norm": None,
    "model.attention_scale": None,
    "model.attention_cap": 0.0,
    "model.logit_cap": 0.0,
    "trainer.eval_sentences": None,
    "trainer.sharding": "none",
    "trainer.shard_size": None,
    "finetune.prompt": None,
}
# The same for the rest of a model's description.
FORMER_FACTS: dict[str, Any] = {
    "overlap": 0.0,
    "sentence_tokens": None,
    "origin": None,
    "reads_letterless": False,
    "annotations": None,
    "parser": None,
    "pairs": None,
}
# The ends of weights' names up to format 2, and since.
FORMER_NAMES = {
    "coder_position_bias": "coder_positions.by_bucket",
    "coder_type_bias": "coder_positions.by_type",
    "coder_context_bias": "coder_positions.of_context",
}


def config(stored: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    """A run's config.yaml, or whatever holds these `sections` of one."""
    filled = deepcopy(dict(stored))
    for key, value in deepcopy(FORMER_VALUES).items():
        section, _, name = key.rpartition(".")
        if not sections or section in sections:
            (filled.setdefault(section, {}) if section else filled).setdefault(name, value)
    return filled


def description(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The config.json of the model or checkpoint `folder`."""
    filled = config(FORMER_FACTS | dict(stored), "model", "decoding")
    if "seed" not in filled:  # Only a user's layer needs it, and then only its run knows it.
        is_needed = filled["model"]["encoder_layer"] or filled["model"]["decoder_layer"]
        filled["seed"] = _run_config(folder).get("seed") if is_needed else None
    if filled["origin"] and "family" not in filled["origin"]:
        _add_family(filled, folder)
    return filled


def record(stored: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's training.json."""
    filled = {"inherited": {}, "optimizer": {"state": {}, "groups": []}, **stored}
    filled["optimizer"] = {
        **filled["optimizer"],
        "state": tensors(dict(filled["optimizer"]["state"]), {}),
    }
    filled["identity"] = deepcopy(FORMER_VALUES) | stored["identity"]
    if "precision" not in stored:  # Format 1 named it only in the run's config, and had no TF32.
        name = _run_config(checkpoint).get("trainer", {}).get("precision")
        filled["precision"] = {"name": name if name in ("bf16", "fp16") else "fp32"}
    return filled


def results(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's results.json. Format 1 has no checksums of its test files."""
    return config({"test_files": {}, "test_document_starts": {}, **stored}, "decoding")


def tensors(stored: dict[str, Any], description: Mapping[str, Any]) -> dict[str, Any]:
    """The weights, frozen weights or training state of the model that has this description.

    A name in the training state ends in its weight's, as in optimizer/mean/NAME.
    """
    for old, new in FORMER_NAMES.items():
        for name in filter(re.compile(rf"(.*/)?(en|de){old}").fullmatch, list(stored)):
            stored[name.replace(old, new)] = stored.pop(name)
    if "impossible_ids" in description and "output_bias" in stored:
        stored["output_bias"] = stored["output_bias"][...]  # Read now, to be changed.
        stored["output_bias"][description["impossible_ids"]] = IMPOSSIBLE
    if description.get("has_stale_head"):
        stored.pop("output_embedding", None)
    return stored


def file_checks(record: Mapping[str, Any]) -> tuple[dict[str, Any], Callable[[Path], Any]]:
    """What each file of a checkpoint must measure, and how. Format 1 has sizes for checksums."""
    if "sizes" in record:
        return record["sizes"], _readable_size
    return record["checksums"] if "crc32" in record else {}, storage.file_checksum


def warn_of_misread_pairs(record: Mapping[str, Any], turned: int) -> None:
    """`turned` pairs run the other way in their files, which format 1 did not see."""
    if record["format_version"] == 1 and turned:
        log.warning(
            f"Up to step {record['progress']['step']}, this run read {turned:,} pairs backwards. "
            "They are read the right way from here on. For a clean result, start a new run_dir."
        )


def place_in_data(epoch: int, step: int, steps_in_epoch: int) -> tuple[int, int]:
    """A corpus that an earlier release misread may have lost a few pairs, and so a step."""
    return (epoch + 1, 0) if step >= steps_in_epoch else (epoch, step)


def _add_family(filled: dict[str, Any], folder: Path) -> None:
    """An origin did not name its family at first, and Marian's imports had two faults."""
    subwords = storage.read_json(folder / "subwords.json", 2)
    model, origin = filled["model"], filled["origin"]
    # After finetune.new_vocabulary, only the shape tells. The rest of BART's kin is tuned alike.
    family = subwords.get("family", "t5" if model["relative"] == "buckets" else "bart")
    filled["origin"] = {**origin, "family": family}
    if family != "marian" or (folder / "training.json").exists():  # A run goes on as it began.
        return
    filled["impossible_ids"] = [*subwords["banned"], subwords["start"]]  # It starts with <pad>.
    tie = {"inputs": "all", "none": "target"}.get(model["tie"])
    if tie and not _run_config(folder) and _has_stale_head(folder, origin, subwords["start"]):
        model["tie"], filled["has_stale_head"] = tie, True
        log.warning(
            f"{folder} was imported with an lm_head that Marian ties to the embedding, so the "
            "embedding is used. Import it again to be rid of this warning."
        )


def _has_stale_head(folder: Path, origin: Mapping[str, Any], pad: int) -> bool:
    """Whether it is still the import of a tied config. Training would have moved <pad>'s bias."""
    # As the converter from Marian writes them, unless the files of the origin are at hand.
    is_tied, first_bias = True, 0.0
    with suppress(ImportError, OSError, TypeError, ValueError, safetensors.SafetensorError):
        path: Any = Path(origin["name"]) / "config.json"
        if origin["revision"]:
            from huggingface_hub import try_to_load_from_cache

            path = try_to_load_from_cache(origin["name"], path.name, revision=origin["revision"])
        is_tied = json.loads(Path(path).read_bytes()).get("tie_word_embeddings", True)
        theirs = safetensors.safe_open(Path(path).with_name("model.safetensors"), "numpy")
        first_bias = theirs.get_tensor("final_logits_bias")[0, pad]
    with suppress(OSError, safetensors.SafetensorError):
        ours = safetensors.safe_open(folder / "model.safetensors", "numpy")
        return is_tied and ours.get_tensor("output_bias")[pad] == first_bias
    return False


def _readable_size(file: Path) -> int | None:
    with suppress(safetensors.SafetensorError):
        if file.suffix == ".safetensors":
            safetensors.safe_open(file, "numpy")
        return file.stat().st_size
    return None


def _run_config(folder: Path) -> dict[str, Any]:
    """Of the run whose model/ or checkpoint this is. Empty if the folder was moved."""
    folder = folder.resolve()
    is_checkpoint = folder.parent.name == "checkpoints"
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
        if is_checkpoint or folder.name == "model":
            return dict(
                yaml.safe_load((folder.parents[is_checkpoint] / "config.yaml").read_bytes())
            )
    return {}
