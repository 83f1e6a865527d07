"""How likely a model finds given translations."""

from collections.abc import Sequence

import numpy as np
import torch

from mtgraph.data.windows import Window
from mtgraph.decoding.batches import in_batches
from mtgraph.decoding.incremental import mix
from mtgraph.graphs.edges import bounds
from mtgraph.model.batch import OUR_FRAMING
from mtgraph.model.loss import chunk_rows
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Framing


def log_probs(
    networks: Sequence[Transformer],
    windows: list[Window],
    tokens: int,
    framing: Framing = OUR_FRAMING,
) -> list[float]:
    """The log-probability of each window's own target sentences, about `tokens` at a time."""
    costs = [sum(map(len, window.source + window.target)) // 2 + 1 for window in windows]
    scores = in_batches(
        lambda batch: _window_log_probs(networks, batch, framing), windows, costs, tokens
    )
    return [float(score) for window in scores for score in window]


def _window_log_probs(
    networks: Sequence[Transformer], windows: list[Window], framing: Framing
) -> list[np.ndarray]:
    batches = [network.batch(windows, framing).to(network.device) for network in networks]
    states = [network.decode(batch) for network, batch in zip(networks, batches, strict=True)]
    labels = batches[0].labels[:, None]
    size = chunk_rows(len(networks[0].output_matrix), labels.device)
    parts = []
    for start in range(0, len(labels), size):
        rows = slice(start, start + size)
        logits = mix([net.logits(own[rows]) for net, own in zip(networks, states, strict=True)])
        parts.append(logits.log_softmax(1, dtype=torch.float32).gather(1, labels[rows]))
    of_tokens = torch.cat(parts)[:, 0].cpu().double().numpy()
    of_sentences = np.add.reduceat(of_tokens, bounds(batches[0].label_counts)[:-1])
    return np.split(of_sentences, np.cumsum([len(w.target) - w.context for w in windows])[:-1])
