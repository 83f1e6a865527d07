"""How likely a model finds given translations."""

from collections.abc import Sequence

import numpy as np
import torch

from mtgraph.data.windows import Window
from mtgraph.decoding.incremental import mix
from mtgraph.model.batch import make_batch
from mtgraph.model.loss import chunk_rows
from mtgraph.model.transformer import Transformer


def sentence_log_probs(networks: Sequence[Transformer], windows: Sequence[Window]) -> np.ndarray:
    """[sentences]: the log-probability of each target sentence, with its EOS, in its window."""
    batches = [make_batch(windows, network.topology).to(network.device) for network in networks]
    states = [network.decode(batch) for network, batch in zip(networks, batches, strict=True)]
    labels = batches[0].labels[:, None]
    size = chunk_rows(len(networks[0].output_matrix), labels.device)
    parts = []
    for start in range(0, len(labels), size):
        rows = slice(start, start + size)
        logits = mix([net.logits(own[rows]) for net, own in zip(networks, states, strict=True)])
        parts.append(logits.log_softmax(1, dtype=torch.float32).gather(1, labels[rows]))
    log_probs = torch.cat(parts)[:, 0].cpu().double().numpy()
    return np.add.reduceat(log_probs, batches[0].target.sentence_bounds[:-1])
