"""Export: refuse what no format can express, write the model, and check it against our own."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mtgraph import storage
from mtgraph.convert import to_ctranslate2, to_transformers
from mtgraph.convert.model_card import model_card
from mtgraph.data.windows import Window
from mtgraph.errors import UserError
from mtgraph.graphs.parts import name_of
from mtgraph.model.stored import TranslationModel

FORMATS = {"transformers": to_transformers, "ctranslate2": to_ctranslate2}
PROBES = (
    "A dog runs.",
    "Über 3 Brücken, s'il vous plaît? Да, 好 🦙.",
    # Long enough to reach the farthest relative position.
    " ".join(f"{number} we go," for number in range(45)),
)
TOLERANCE = 5e-3  # of a token's log-probability


def export_model(model: TranslationModel, kind: str, output: Path, source: Path | None) -> None:
    """kind: a key of FORMATS. source: the model's own folder, where its run's record is sought."""
    _refuse_what_no_format_has(model)
    with storage.atomic_folder(output) as folder:
        usage = FORMATS[kind].write(model, folder)
        lines = _probes(model)
        for line, (found, text) in zip(
            lines, FORMATS[kind].replay(model, folder, lines), strict=True
        ):
            expected, expected_text = _replay(model, line)
            is_close = found.shape == expected.shape and found.allclose(expected, 1e-4, TOLERANCE)
            if not is_close or text.strip() != expected_text.strip():
                raise UserError(
                    f"In {kind}, this model does not treat {line[:40]!r} as it does in mtgraph, "
                    f"so nothing was written. Upgrade {kind}, or try the other --format."
                )
        (folder / "README.md").write_text(model_card(model, kind, usage, source), "utf-8")


def _refuse_what_no_format_has(model: TranslationModel) -> None:
    config, topology = model.network.config, model.network.topology
    if not topology.is_complete:
        problem = f"the graph {name_of(topology.config)}"
        remedy = "graph=dense"
    elif config.targets:
        problem, remedy = f"the layer {config.targets[0]}", "the built-in layers"
    elif model.context:
        problem, remedy = "document context", "dataset.context=0"
    elif (
        config.relative == "buckets" and topology.settings["max_distance"] < config.bucket_distance
    ):
        problem = "buckets that graph.max_distance cuts short"
        remedy = f"graph.max_distance={config.bucket_distance}"
    else:
        return
    raise UserError(
        f"Neither transformers nor CTranslate2 can express {problem}. To export a model, train "
        f"or fine-tune it with {remedy}."
    )


def _probes(model: TranslationModel) -> list[str]:
    """With a line of the last tokens of the vocabulary, where the added ones are."""
    subwords, config = model.subwords, model.network.config
    size = len(subwords.target)
    words = subwords.target.decode([[row] for row in range(max(0, size - 10), size)])
    last = [word.strip() for word in words if word.isprintable() and "\ufffd" not in word]
    room = config.max_positions - len(subwords.framing.source_prefix) - 2
    sides = subwords.source, subwords.target
    lines = [*PROBES, " ".join(["A", *filter(None, last)])]
    for index, line in enumerate(lines):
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
        logits = network.logits(network.decode(batch))
    logits[:, subwords.target.forbidden] = to_ctranslate2.NEVER
    log_probs = logits.log_softmax(1).gather(1, batch.labels[:, None])[:, 0]
    return log_probs, subwords.target.decode(target)[0]
