"""Small random models, and graphs from outside the package."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from mtgraph.accelerate import accelerate
from mtgraph.config.model import DecodingConfig, ModelConfig
from mtgraph.convert.tokens import grow_tables, network_with
from mtgraph.data.windows import Window
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.model.stored import TranslationModel
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Framing
from mtgraph.tokenizers.subwords import train_subwords

_TUTORIAL = (Path(__file__).parents[1] / "docs" / "own-graph.md").read_text("utf-8")
SENTENCE_GRAPH_CODE = re.search(r"```python\n(.*?)```", _TUTORIAL, re.DOTALL)[1]
exec(SENTENCE_GRAPH_CODE)  # Defines `sentence_nodes`.

GRAPHS = {
    "bpt": {"_target_": BUILT_IN["bpt"], "k": 1},
    "bpt4": {"_target_": BUILT_IN["bpt"], "k": 4},
    "dense": {"_target_": BUILT_IN["dense"], "max_distance": 5},
    "window": {"_target_": BUILT_IN["window"], "size": 2},
    "strided": {"_target_": BUILT_IN["strided"], "size": 1, "stride": 3},
    "sentences": {"_target_": "small_models.sentence_nodes"},
}
VOCABULARY = 20
# Between them, these differ from the default model in every option.
LIKE_T5 = {
    "head_dim": 8,
    "norm_type": "rms",
    "norm_eps": 1e-6,
    "embedding_norm": False,
    "scale_embedding": False,
    "scale_attention": False,
    "scale_output": True,
    "relative": "buckets",
    "buckets": 8,
    "bucket_distance": 5,
    "activation": "gelu_tanh",
    "gated": True,
    "tie": "inputs",
}
LIKE_BART = {
    "norm": "post",
    "bias": True,
    "output_bias": True,
    "activation": "gelu",
    "positions": "absolute",
    "absolute": "learned",
    "max_positions": 64,
}
LIKE_LLAMA = {
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 16,
    "relative": "rotary",
    "activation": "silu",
    "gated": True,
    "layer_windows": [4, 0],
    "spans": "pooled",
}
LIKE_GEMMA = LIKE_LLAMA | {
    "encoder_layers": 0,
    "norm": "both",
    "norm_type": "rms",
    "qk_norm": "before",
    "biases": ["qkv"],
    "attention_scale": 0.4,
    "attention_cap": 3.0,
    "logit_cap": 4.0,
    "local_rotary_base": 100.0,
    "rotary_scaling": {"rope_type": "linear", "factor": 2.0},
}
PROMPTED = Framing((5, 6), (7, 8), end=1, opening=(2, 9, 9, 4), separator=(4,))
# As in mBART-50: a language tag on each side, and a decoder that starts with the end token.
TAGGED = Framing(source_prefix=(5, 6), source_suffix=(1, 7), start=1, target_prefix=(8, 9), end=1)
LINES = [
    "A dog runs.",
    "The small child sees a very old house near the river, and goes in.",
    "No.",
    "Two cats sleep on the warm stone wall.",
    "It rains today.",
]


def network(graph="bpt", vocabulary=VOCABULARY, backend="auto", seed=0, fast=True, **settings):
    torch.manual_seed(seed)
    shape = {"encoder_layers": 3, "decoder_layers": 3, "dim": 32, "ff_dim": 48, "heads": 2}
    config = ModelConfig(**shape | {"spans": "learned"} | settings)
    topology = Topology(GRAPHS[graph] if isinstance(graph, str) else graph)
    model = Transformer(config, topology, vocabulary, vocabulary, backend).eval()
    return accelerate(model) if fast else model


def shaken(model):
    """With noise on every weight, so that no bias is zero and no norm's gain is one."""
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def windows(*shapes, seed=0, vocabulary=VOCABULARY):
    """Each shape lists a window's sentences as (source length, target length)."""
    random = np.random.default_rng(seed)
    return [
        Window(
            *(
                [random.integers(4, vocabulary, n) for n in side]
                for side in zip(*shape, strict=True)
            )
        )
        for shape in shapes
    ]


@cache
def subwords():
    return train_subwords(LINES * 3, LINES * 3, 330, joint=True)


def saved_model(graph="bpt", context=0, seed=0, **decoding):
    random_network = network(graph, len(subwords().target), seed=seed, tie="none")
    settings = DecodingConfig(**{"max_length_ratio": 0.5, "max_length_extra": 3} | decoding)
    return TranslationModel(random_network, subwords(), "en", "de", context, settings)


def add_tokens(model, tokens):
    """A copy of `model` whose tokenizers and tables also have `tokens`."""
    subwords, rows = model.subwords.with_tokens(tokens)
    weights = grow_tables(model.network.state_dict(), rows)
    grown = network_with(weights, model.network.config, model.network.topology.config, subwords)
    return replace(model, network=grown, subwords=subwords)
