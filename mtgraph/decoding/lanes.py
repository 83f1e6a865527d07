"""The incremental decoder for a search that stays on the device.

Each sentence has a fixed number of lanes, with one hypothesis in each. All of them are at the same
position, and so have the same graph. The host therefore lays out several steps ahead, as if each
sentence had one lane. The device repeats that layout for every lane, and alone knows which lane's
keys each hypothesis has inherited.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.decoding.incremental import IncrementalDecoder
from mtgraph.graphs.batching import BatchedGraph, with_token_edges
from mtgraph.graphs.edges import Edges
from mtgraph.graphs.limits import check_batch_edges
from mtgraph.graphs.upload import Parcel
from mtgraph.model.batch import cross_edges


class LaneDecoder:
    """Takes over a decoder that has begun its sentences. Row s * width + l is lane l of sentence s.

    slots: int32 [nodes, width], the cache slot that each lane reads for each node of the host's.
    owners: [nodes], the sentence that each node belongs to.
    """

    def __init__(self, decoder: IncrementalDecoder, width: int) -> None:
        self.decoder, self.network, self.width = decoder, decoder.network, width
        self.used_slots = decoder.used_slots
        self.slots = self._slots(0, self.used_slots)[:, None].expand(-1, width)

    def plan(self, sentences: np.ndarray, steps: int) -> None:
        """Go on with these of the sentences, for up to this many steps."""
        decoder, ones = self.decoder, np.ones_like(sentences)
        decoder.select(sentences)
        inputs = [decoder.next_input(ones, ones) for _ in range(steps)]
        # A node that all lanes share, as the first one and the context are, may have any owner.
        owners = np.zeros(decoder.used_slots, np.int64)
        owners[decoder.slots] = np.arange(len(sentences))[:, None]
        cross = cross_edges(decoder.source, decoder.sentences, decoder.config)
        parcel = Parcel((inputs, cross, torch.from_numpy(owners)), self.network.device)
        self.inputs, cross, self.owners = parcel.upload()
        self.cross, _ = self._repeated(cross)

    def step(self, tokens: Tensor) -> Tensor:
        """Feed each lane a token: [sentences, width] -> logits [sentences * width, vocabulary]."""
        one = self.inputs.pop(0)
        positions, graph = one.positions.repeat_interleave(self.width), self._add_nodes(one.graph)
        target = replace(one, ids=tokens.flatten(), positions=positions, graph=graph)
        decoder = self.decoder
        states = self.network.run_decoder(target, decoder.encoded, self.cross, decoder.caches)
        # bf16 would round a logit of 40 to quarters. Normalised states cannot overflow fp16.
        with torch.autocast("cuda", torch.float16, torch.is_autocast_enabled("cuda")):
            return self.network.logits(states)

    def reorder(self, parents: Tensor) -> None:
        """Each lane takes over the keys and values of its parent lane: [sentences, width]."""
        self.slots = self.slots.gather(1, parents[self.owners[: len(self.slots)]])

    def _add_nodes(self, one: BatchedGraph) -> BatchedGraph:
        """Give each lane its own copy of one lane's new nodes."""
        assert isinstance(one.edges, Edges) and isinstance(one.token_edges, Edges)
        width, start = self.width, self.used_slots
        self.used_slots += width * (one.nodes + (len(one.pools.offsets) - 1 if one.pools else 0))
        self.slots = torch.cat([self.slots, self._slots(start, self.used_slots).view(-1, width)])
        token_edges = len(one.token_edges.sources) * width
        graph = with_token_edges(self._in_cache(one.edges), one.tokens * width, token_edges)
        return replace(graph, pools=one.pools and self._in_cache(one.pools))

    def _in_cache(self, one: Edges) -> Edges:
        edges, queries = self._repeated(one)
        return replace(edges, sources=self.slots[edges.sources, queries % self.width])

    def _repeated(self, one: Edges) -> tuple[Edges, Tensor]:
        """The edges with each query once for each lane, and the query that each leads to."""
        count = len(one.sources) * self.width
        check_batch_edges(count)
        degrees = one.offsets.diff().repeat_interleave(self.width)
        offsets = functional.pad(degrees.cumsum(0, dtype=torch.int32), (1, 0))
        queries = torch.repeat_interleave(degrees, output_size=count)
        shifts = one.offsets[:-1].repeat_interleave(self.width) - offsets[:-1]
        originals = torch.arange(count, device=queries.device) + shifts[queries]
        types, sizes = (x if x is None else x[originals] for x in (one.types, one.log_sizes))
        return Edges(offsets, one.sources[originals], types, log_sizes=sizes), queries

    def _slots(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=self.network.device)
