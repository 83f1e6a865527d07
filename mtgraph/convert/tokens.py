"""New tokens for a trained model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mtgraph.model.stored import TranslationModel
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import uninitialized
from mtgraph.tokenizers.subwords import NewRows


def add_tokens(model: TranslationModel, tokens: Sequence[str]) -> TranslationModel:
    """A copy of `model` whose tokenizers and tables also have `tokens`."""
    subwords, (source_rows, target_rows) = model.subwords.with_tokens(tokens)
    weights = model.network.state_dict()
    for name in ("source_embedding", "target_embedding", "output_embedding", "output_bias"):
        if name in weights:
            rows = source_rows if name == "source_embedding" else target_rows
            weights[name] = _grown(weights[name], rows)
    sizes = len(subwords.source), len(subwords.target)
    with uninitialized():
        network = Transformer(model.network.config, model.network.topology, *sizes).eval()
    network.load_state_dict(weights)
    return replace(model, network=network, subwords=subwords)


def _grown(table: Tensor, rows: NewRows) -> Tensor:
    """A new row lies halfway between the mean of its old spelling and the mean of the table.

    Its logit is then a mean of old ones, and never the highest until it has been trained.
    """
    mean = table.mean(0)
    new = [(table[ids].mean(0) + mean)[None] / 2 for ids in rows.values()]
    return torch.cat([table, *new])
