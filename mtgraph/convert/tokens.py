"""New tokens for a trained model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtgraph.config.model import ModelConfig
from mtgraph.graphs.topology import Topology
from mtgraph.model.tensor_files import Weights
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import move_into, uninitialized
from mtgraph.tokenizers.subwords import NewRows, Subwords

# The weights that have a row for each token, and whose tokens those are.
TOKEN_TABLES = {
    "source_embedding": "source",
    **dict.fromkeys(["target_embedding", "output_embedding", "output_bias"], "target"),
}
# Of a new row's own random direction, as a share of the spread of the old rows.
OWN_DIRECTION = 0.3


def network_with(
    weights: Weights, config: ModelConfig, graph: dict[str, Any], subwords: Subwords
) -> Transformer:
    sizes = len(subwords.source), len(subwords.target)
    with uninitialized():
        network = Transformer(config, Topology(graph, subwords.source), *sizes).eval()
    move_into(network, weights, as_stored=False)
    return network


def grow_tables(weights: Weights, rows: Sequence[NewRows]) -> dict[str, Any]:
    """`weights` with the new rows of the source and of the target, as `with_tokens` gives them."""
    source, target = rows
    tables = {name: source if side == "source" else target for name, side in TOKEN_TABLES.items()}
    return {key: _grown(w[...], tables[key]) if key in tables else w for key, w in weights.items()}


def _grown(table: Tensor, rows: NewRows) -> Tensor:
    """A new row is a mean of old ones, so that its logit is not the highest, plus a little noise.

    Without the noise it could never be the highest unless the row itself moved far. A frozen row
    does not, and T5's are so large that they hardly do. With it, the layers can learn to aim at it.
    """
    if not rows:
        return table
    table = table.float()
    mean, spread, new = table.mean(0), table.std(0) * (table.dim() > 1), []
    for row, shares in rows.items():
        start = mean + sum(share * (table[old] - mean) for old, share in shares.items())
        noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(row))
        new.append((start + OWN_DIRECTION * spread * noise)[None])
    return torch.cat([table, *new])
