"""Export: refuse what no format can express, write the model, and check it against our own."""

from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtgraph import storage
from mtgraph.config.model import ModelConfig
from mtgraph.convert import to_causal_lm, to_ctranslate2, to_generator, to_transformers
from mtgraph.convert.model_card import model_card
from mtgraph.data.windows import Window
from mtgraph.errors import UserError, require
from mtgraph.graphs.parts import name_of
from mtgraph.model.stored import TranslationModel

# For a model with an encoder, and for one without.
FORMATS = {
    "transformers": (to_transformers, to_causal_lm),
    "ctranslate2": (to_ctranslate2, to_generator),
}
# Settings that both formats have only for decoder-only models, each with its plain value.
DECODER_ONLY = {
    "layer_windows": "[]",
    "qk_norm": "null",
    "attention_scale": "null",
    "attention_cap": "0",
    "logit_cap": "0",
}
PROBES = (
    "A dog runs.",
    "Über 3 Brücken, s'il vous plaît? Да, 好 🦙.",
    # Long enough to reach the farthest relative position.
    " ".join(f"{number} we go," for number in range(45)),
)
TOLERANCE = 5e-3  # of a token's log-probability


def export_model(model: TranslationModel, kind: str, output: Path, source: Path | None) -> None:
    """kind: a key of FORMATS. source: the model's own folder, where its run's record is sought."""
    target = _writer(model, kind)
    if obstacles := _obstacles(model, kind):
        others = [other for other in FORMATS if not _obstacles(model, other)]
        raise UserError(
            f"{kind} cannot express:\n"
            + "".join(f"  {problem}: needs {remedy}\n" for problem, remedy in obstacles)
            + "".join(f"Use --format {other}. Or else: " for other in others)
            + "Train or fine-tune the model with all that it needs."
        )
    with storage.atomic_folder(output) as folder:
        target.write(model, folder)
        lines, opened = _probes(model), _try_usage(model, kind, folder)
        for line, (found, text) in zip(lines, target.replay(model, opened, lines), strict=True):
            expected, expected_text = _replay(model, line)
            is_close = found.shape == expected.shape and found.allclose(expected, 1e-4, TOLERANCE)
            if not is_close or text.strip() != expected_text.strip():
                raise UserError(
                    f"In {kind}, this model does not treat {line[:40]!r} as it does in mtgraph, "
                    f"so nothing was written. Upgrade {kind}, or try the other --format."
                )
        card = model_card(model, kind, target.usage(model), source)
        (folder / "README.md").write_text(card, "utf-8")


def _writer(model: TranslationModel, kind: str) -> ModuleType:
    return FORMATS[kind][not model.network.config.encoder_layers]


def _obstacles(model: TranslationModel, kind: str) -> list[tuple[str, str]]:
    """Each thing that the format cannot express, and the setting that would do without it."""
    config, topology, found = model.network.config, model.network.topology, []
    if not topology.is_complete or topology.routing:
        found += [(f"the graph {name_of(topology.config)}", "graph=dense")]
    elif (
        config.relative == "buckets" and topology.settings["max_distance"] < config.bucket_distance
    ):
        found += [("buckets that are cut short", f"graph.max_distance={config.bucket_distance}")]
    found += [(f"the layer {layer}", "the built-in layers") for layer in config.targets]
    if config.encoder_layers:  # Without one, a document is just a longer prompt.
        found += [("document context", "dataset.context=0")] * bool(model.context)
        found += _decoder_only_traits(config)
    return found + _writer(model, kind).obstacles(model)


def _decoder_only_traits(config: ModelConfig) -> list[tuple[str, str]]:
    plain = {key: value for key, value in DECODER_ONLY.items() if getattr(config, key)}
    plain |= {"kv_heads": "null"} if config.key_heads != config.heads else {}
    plain |= {"relative": "vectors"} if config.relative_positions == "rotary" else {}
    plain |= {"norm": "pre"} if config.norm == "both" else {}
    return [
        (f"model.{key}={getattr(config, key)} beside an encoder", f"model.{key}={value}")
        for key, value in plain.items()
    ]


def _try_usage(model: TranslationModel, kind: str, folder: Path) -> dict[str, Any]:
    """Run the model card's program for a few steps. Returns its variables."""
    require(kind, "export")
    variables = {"folder": str(folder), "line": PROBES[0]}
    try:
        exec(_writer(model, kind).usage(model, steps=3), variables)
    except Exception as error:  # Whatever the other library raises.
        raise UserError(
            f"{kind} cannot translate with this export ({error}), so nothing was written. Upgrade "
            f"{kind}, or try the other --format."
        ) from error
    return variables


def _probes(model: TranslationModel) -> list[str]:
    """With a line of the last tokens of the vocabulary, where the added ones are."""
    subwords, config = model.subwords, model.network.config
    rows = range(len(subwords.target))[-10:]
    words = subwords.target.decode([[row] for row in rows])
    # The other libraries read a tag in a line as the tag, and we as text.
    spelt = zip(rows, words, subwords.target.encode(words), strict=True)
    last = [word.strip() for row, word, ids in spelt if row in ids and word.isprintable()]
    room = config.max_positions - len(subwords.framing.source_prefix) - 2
    sides = subwords.source, subwords.target
    lines = [*PROBES, " ".join(["A", *filter(None, last)])]
    for index, line in enumerate(lines if config.encoder_layers else ()):
        while line and max(len(side.encode([line])[0]) for side in sides) > room:
            line = line[: len(line) // 2].strip()
        lines[index] = line
    return lines


def _replay(model: TranslationModel, line: str) -> tuple[Tensor, str]:
    """With `line` as source and as target: each label's log-probability, and the labels' text."""
    subwords, network = model.subwords, model.network
    source, target = subwords.source.encode([line]), subwords.target.encode([line])
    window = Window([np.array(source[0], np.int64)], [np.array(target[0], np.int64)])
    batch = network.batch([window], subwords.framing)
    with torch.no_grad():
        logits = network.logits(network.label_states(batch))
    logits[:, subwords.target.forbidden] = to_ctranslate2.NEVER
    log_probs = logits.log_softmax(1).gather(1, batch.labels[:, None])[:, 0]
    return log_probs, subwords.target.decode(target)[0]
