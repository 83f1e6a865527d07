"""How likely a model finds given translations."""

from collections.abc import Sequence

import numpy as np
import torch

from mtgraph.data.windows import Window
from mtgraph.decoding.batches import in_batches
from mtgraph.decoding.incremental import mix
from mtgraph.model.batch import make_batch
from mtgraph.model.loss import chunk_rows
from mtgraph.model.transformer import Transformer


def log_probs(networks: Sequence[Transformer], windows: list[Window], tokens: int) -> list[float]:
    """The log-probability of each target sentence with its EOS, about `tokens` at a time."""
    costs = [sum(map(len, window.source + window.target)) // 2 + 1 for window in windows]
    scores = in_batches(lambda batch: _window_log_probs(networks, batch), windows, costs, tokens)
    return [float(score) for window in scores for score in window]


def _window_log_probs(networks: Sequence[Transformer], windows: list[Window]) -> list[np.ndarray]:
    batches = [make_batch(windows, network.topology).to(network.device) for network in networks]
    states = [network.decode(batch) for network, batch in zip(networks, batches, strict=True)]
    labels = batches[0].labels[:, None]
    size = chunk_rows(len(networks[0].output_matrix), labels.device)
    parts = []
    for start in range(0, len(labels), size):
        rows = slice(start, start + size)
        logits = mix([net.logits(own[rows]) for net, own in zip(networks, states, strict=True)])
        parts.append(logits.log_softmax(1, dtype=torch.float32).gather(1, labels[rows]))
    of_tokens = torch.cat(parts)[:, 0].cpu().double().numpy()
    of_sentences = np.add.reduceat(of_tokens, batches[0].target.sentence_bounds[:-1])
    return np.split(of_sentences, np.cumsum([len(window.target) for window in windows])[:-1])
