"""New tokens for a trained model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mtgraph.graphs.topology import Topology
from mtgraph.model.stored import TranslationModel
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import uninitialized
from mtgraph.tokenizers.subwords import NewRows

# The weights that have a row for each token, and whose tokens those are.
TOKEN_TABLES = {
    "source_embedding": "source",
    **dict.fromkeys(["target_embedding", "output_embedding", "output_bias"], "target"),
}


def add_tokens(model: TranslationModel, tokens: Sequence[str]) -> TranslationModel:
    """A copy of `model` whose tokenizers and tables also have `tokens`."""
    subwords, rows = model.subwords.with_tokens(tokens)
    weights = grow_tables(model.network.state_dict(), rows)
    sizes = len(subwords.source), len(subwords.target)
    topology = Topology(model.network.topology.config, subwords.source)
    with uninitialized():
        network = Transformer(model.network.config, topology, *sizes).eval()
    network.load_state_dict(weights)
    return replace(model, network=network, subwords=subwords)


def grow_tables(weights: Mapping[str, Tensor], rows: Sequence[NewRows]) -> dict[str, Tensor]:
    """`weights` with the new rows of the source and of the target, as `with_tokens` gives them."""
    source, target = rows
    tables = {name: source if side == "source" else target for name, side in TOKEN_TABLES.items()}
    return {key: _grown(w, tables[key]) if key in tables else w for key, w in weights.items()}


def _grown(table: Tensor, rows: NewRows) -> Tensor:
    """A new row lies halfway between the mean of its old spelling and the mean of the table.

    Its logit is then a mean of old ones, and never the highest until it has been trained.
    """
    mean = table.mean(0)
    new = [(table[ids].mean(0) + mean)[None] / 2 for ids in rows.values()]
    return torch.cat([table, *new])
