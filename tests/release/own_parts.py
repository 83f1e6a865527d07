"""A user's loss and layers, as the manual of commit c620754 shows them. They must keep working."""

import torch
import torch.nn.functional as F
from torch import nn

from mtgraph.layers import DecoderLayer, FeedForward, SelfAttention


def focal(logits, labels, label_smoothing, gamma=1.0):
    losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
    probability = logits.softmax(1).gather(1, labels[:, None])[:, 0]
    return (1 - probability.detach()) ** gamma * losses


class Macaron(nn.Module):
    def __init__(self, config, step=0.5):
        super().__init__()
        self.step = step
        self.before = FeedForward(config)
        self.self_attention = SelfAttention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, states, context):
        states = torch.lerp(states, self.before(states), self.step)
        states = self.self_attention(states, context)
        return torch.lerp(states, self.feed_forward(states), self.step)


class Adapted(DecoderLayer):
    def __init__(self, config, width=16):
        super().__init__(config)
        self.down = nn.Linear(config.dim, width)
        self.up = nn.Linear(width, config.dim)

    def forward(self, states, context):
        states = super().forward(states, context)
        return states + self.up(self.down(states).relu())
