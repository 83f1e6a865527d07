"""How the model knows where a token is.

Absolute positions are added to the embeddings. Relative ones are a module, whose result reaches
every self-attention of a stack: a bias on the scores, or a rotation of queries and keys.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtgraph.config.model import ModelConfig
from mtgraph.errors import UserError
from mtgraph.graphs.routes import Routing
from mtgraph.graphs.topology import BUILT_IN, Topology

# A bias that is new to a trained model must move by whole units within a few hundred small steps.
# So it is stored divided by this.
BIAS_GAIN = 16
SPAN_BIAS = -3.0  # Where the bias on spans of other sentences starts. They then count little.
# The distances of edge types are measured in graphs of this many tokens.
PROBE_LENGTH, MATCH_LENGTH = 256, 1024

# A bias on the scores, [edge types, heads], and a rotation, [tokens, 2, head size / 2].
Placement = tuple[Tensor | None, Tensor | None]


class Positions(nn.Module):
    """No relative positions, or only those that each layer learns for each edge type."""

    def forward(self, positions: Tensor, reach: int) -> Placement:
        """positions: [tokens]. reach: how far the layers read, or 0 for no limit."""
        return None, None


class Rotary(Positions):
    """RoPE (Su et al. 2021): each pair of a head's numbers turns at a rate of its own."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        rates, self.gain = _rotary_rates(
            config.head_size, config.rotary_base, config.rotary_scaling
        )
        local = config.local_rotary_base
        self.register_buffer("rates", rates, persistent=False)
        self.register_buffer(
            "local_rates",
            _rotary_rates(config.head_size, local)[0] if local else None,
            persistent=False,
        )

    def forward(self, positions: Tensor, reach: int) -> Placement:
        is_local = reach and self.local_rates is not None
        angles = positions[:, None] * self.get_buffer("local_rates" if is_local else "rates")
        return None, torch.stack([angles.cos(), angles.sin()], 1) * (1 if is_local else self.gain)


class Rotate(nn.Module):
    """Applies a rotation to [tokens, heads, head size]. Number i pairs with i + head size / 2."""

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        (cos, sin), (first, second) = rotation[:, :, None].unbind(1), x.chunk(2, 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 2).to(x.dtype)


class Buckets(Positions):
    """A learnt bias for each head and bucket of distances (Raffel et al. 2020).

    An edge type has the bucket of its distance. With pooled spans, each edge has the bucket of its
    own distance instead, and its type a further bias: `pooling` makes one number of the two.
    """

    def __init__(self, config: ModelConfig, topology: Topology, causal: bool) -> None:
        super().__init__()
        self.by_bucket, self.by_type, self.of_context = (
            table(config.buckets, config.heads),
            None,
            None,
        )
        if config.types_by_distance and not topology.is_complete:
            self.by_type = nn.Parameter(torch.zeros(topology.type_count, config.heads))
            self.of_context = (
                nn.Parameter(torch.zeros(config.heads)) if config.is_anchored else None
            )
        else:
            leftwards = np.nan_to_num(_type_distances(topology, causal, PROBE_LENGTH))
            buckets = _buckets(config, torch.from_numpy(leftwards.astype(np.int64)), causal)
            self.register_buffer("buckets", buckets, persistent=False)

    def forward(self, positions: Tensor, reach: int) -> Placement:
        bias: Tensor = self.by_bucket
        if self.by_type is None:
            return bias.T[:, self.get_buffer("buckets")].T, None  # By head, as kernels read it.
        if self.of_context is not None:  # The spans of other sentences have buckets of their own.
            bias = torch.cat([bias, bias + (SPAN_BIAS + BIAS_GAIN * self.of_context)])
        return (BIAS_GAIN * self.by_type[:, None] + bias).flatten(0, 1), None


def relative_positions(config: ModelConfig, topology: Topology, causal: bool) -> Positions:
    kind = config.relative_positions
    needs_places = kind == "rotary" or any(config.layer_windows)
    if (
        needs_places
        and config.spans == "learned"
        and topology.graph(PROBE_LENGTH, causal).nodes > PROBE_LENGTH
    ):
        key = "relative=rotary" if kind == "rotary" else "layer_windows"
        raise UserError(f"model.{key} needs a position for each span. Set model.spans=pooled.")
    if kind == "buckets":
        return Buckets(config, topology, causal)
    return Rotary(config) if kind == "rotary" else Positions()


def routing_of(config: ModelConfig, topology: Topology) -> Routing | None:
    """With `routed`. Only a decoder-only model has a trained length to move its keys into."""
    if not topology.routing or config.encoder_layers or config.relative_positions != "rotary":
        return topology.routing
    rates, _ = _rotary_rates(config.head_size, config.rotary_base, config.rotary_scaling)
    return topology.routing.moving(rates.numpy(), config.max_positions)


def table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(torch.empty(rows, width), std=width**-0.5))


def sinusoids(positions: Tensor, dim: int, fairseq: bool = False) -> Tensor:
    """[tokens] -> [tokens, dim]: all the sines of Vaswani et al., then all the cosines.

    fairseq counts positions from 2, and its slowest rate is exactly 1 / 10,000.
    """
    if fairseq:
        steps = torch.arange(dim // 2, device=positions.device)
        angles = (positions[:, None] + 2) * (steps * -(math.log(10_000) / (dim // 2 - 1))).exp()
    else:
        rates = 10_000 ** (-torch.arange(0, dim, 2, device=positions.device) / dim)
        angles = positions[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim]


def _rotary_rates(
    size: int, base: float, scaling: dict[str, Any] | None = None
) -> tuple[Tensor, float]:
    """The angle by which each pair turns for one position, and a gain on queries and keys.

    To read `factor` times as far as in its first training, a model slows pairs by that factor: all
    of them, or with llama3 and YaRN (Peng et al. 2023) those that turned seldom in that length.
    """
    pairs = torch.arange(size // 2, device="cpu")
    rates, gain = 1 / base ** (2 * pairs / size), 1.0
    if not scaling:
        return rates, gain
    factor, length = scaling["factor"], scaling.get("original_max_position_embeddings", 0)
    slowed = torch.ones_like(rates)
    if scaling["rope_type"] == "llama3":
        few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = (many - length * rates / math.tau) / (many - few)
    elif scaling["rope_type"] == "yarn":
        turns = scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)
        first, last = (size / 2 * math.log(length / (n * math.tau), base) for n in turns)
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        slowed = (pairs - first) / (last - first or 0.001)
        gain = scaling.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return torch.lerp(rates, rates / factor, slowed.clamp(0, 1)), gain


def edge_buckets(config: ModelConfig, leftwards: np.ndarray, causal: bool) -> np.ndarray:
    """The bucket of each of many distances: int32 [edges]."""
    far = config.bucket_distance
    table = _buckets(config, torch.arange(-far, far + 1), causal).int().numpy()
    return table.take(leftwards + far, mode="clip")


def _buckets(config: ModelConfig, leftwards: Tensor, causal: bool) -> Tensor:
    """Of a direction's buckets, half hold one distance each. The rest share the distances up to
    `bucket_distance` on a logarithmic scale. The encoder has two directions and the decoder one.
    """
    count = config.buckets if causal else config.buckets // 2
    distances, exact = leftwards.clamp(min=0) if causal else leftwards.abs(), count // 2
    share = (distances.clamp(min=exact) / exact).log() / math.log(config.bucket_distance / exact)
    coarse = (exact + (share * (count - exact)).long()).clamp(max=count - 1)
    buckets = torch.where(distances < exact, distances, coarse)
    if not causal:
        return buckets + count * (leftwards < 0)
    spares_last = config.running_text and config.spare_last_bucket
    return buckets.clamp(max=count - 2) if spares_last else buckets


def matching_types(old: Topology, new: Topology, causal: bool) -> Tensor:
    """For each edge type of `new`, the type of `old` that lies at the nearest distance, or -1."""
    known, wanted = (_type_distances(graph, causal, MATCH_LENGTH) for graph in (old, new))
    if not old.is_complete:  # A type that no edge has was never trained.
        known = np.where(
            np.isin(range(len(known)), old.graph(MATCH_LENGTH, causal).types), known, np.nan
        )
    nearest = [-1 if np.isnan(d) else np.nanargmin(np.abs(known - d)) for d in wanted]
    return torch.tensor(nearest)


def _type_distances(topology: Topology, causal: bool, length: int) -> np.ndarray:
    """How far to the left of its reader the source of each edge type lies.

    Negative is right, and NaN is a type that no token reads in a graph of `length` tokens.
    """
    types = np.arange(topology.type_count)
    if topology.is_complete or topology.target in (BUILT_IN["window"], BUILT_IN["strided"]):
        return np.where(types % 2, (types + 1) // 2, -types // 2)
    # In any other graph, a type stands for the shortest of its edges into a token. A span lies
    # at its middle.
    graph = topology.graph(length, causal)
    into_token = graph.destinations < graph.tokens
    middles = np.add(*graph.extents()) // 2
    leftwards = (graph.destinations - middles[graph.sources])[into_token]
    order = np.argsort(np.abs(leftwards), kind="stable")
    seen, shortest = np.unique(graph.types[into_token][order], return_index=True)
    distances = np.full(len(types), np.nan)
    distances[seen] = leftwards[order][shortest]
    return distances
