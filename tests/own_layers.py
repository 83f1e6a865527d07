"""The manual's own layers, and layers that each break one rule."""

import re
from pathlib import Path

import torch
from torch import nn

from mtgraph.layers import CrossAttention, DecoderLayer, EncoderLayer, SelfAttention

PAGE = (Path(__file__).parents[1] / "docs" / "own-layer.md").read_text("utf-8")
CODE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
exec(CODE)  # Defines `Macaron` and `Adapted`.


class Twice(DecoderLayer):
    def __init__(self, config):
        super().__init__(config)
        self.more = nn.ModuleList([SelfAttention(config), CrossAttention(config)])

    def forward(self, states, context):
        for attention in self.more:
            states = attention(states, context)
        return super().forward(states, context)


class Faulty(DecoderLayer):
    def __init__(self, config, fault):
        super().__init__(config)
        self.fault = fault
        self.gate = nn.Parameter(torch.zeros(config.dim))
        self.batch_norm = nn.BatchNorm1d(config.dim)

    def forward(self, states, context):
        states = super().forward(states, context)
        rows = torch.arange(len(states))[:, None]
        return {
            "shape": lambda: states[:, :8],
            "tuple": lambda: (states, None),
            "raises": lambda: states @ states,
            "nan": lambda: states.log(),
            "in place": lambda: states.sigmoid().mul_(2),
            "gated mean": lambda: states + self.gate * states.mean(0),
            "batch norm": lambda: self.batch_norm(states),
            "future": lambda: states + states.roll(-1, 0) * (rows == 6),
            "noise": lambda: nn.functional.dropout(states, 0.5),
            "row number": lambda: states + torch.sin(rows * torch.arange(states.shape[1])),
            "past": lambda: states + states.roll(1, 0) * ((rows % 8 != 0) & (rows < 13)),
        }[self.fault]()


class Pooling(EncoderLayer):
    def forward(self, states, context):
        return super().forward(states + states.mean(0), context)


class Unbuilt(EncoderLayer):
    def __init__(self, config):
        super().__init__(config)
        self.size = config.width


def no_module(config):
    return config.dim
