"""Scores on dev and test sets. The ranks divide the work, and each sentence counts once."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mtgraph.config.training import TrainerConfig
from mtgraph.data.sampler import evaluation_batches
from mtgraph.data.store import Split
from mtgraph.decoding.translator import Translator
from mtgraph.distributed.world import World
from mtgraph.evaluation.metrics import score
from mtgraph.model.batch import make_batch
from mtgraph.model.stored import TranslationModel

# How many sentences are translated between two looks at `interrupted`.
CHUNK_SENTENCES = 512


@dataclass
class Scorer:
    saved: TranslationModel
    config: TrainerConfig
    world: World

    def evaluate(
        self, split: Split, interrupted: Callable[[], bool] = lambda: False
    ) -> dict[str, Any] | None:
        """Loss, perplexity, accuracy and greedy BLEU; None if any rank was interrupted."""
        scores = self._teacher_forced(split, interrupted)
        if not math.isfinite(scores["loss"]):
            return scores
        lines = self.translate(split, 1, interrupted)
        if any(self.world.gather(interrupted())):
            return None
        return scores | {"bleu": self.score(split, lines)["bleu"]}

    def translate(
        self, split: Split, beam: int | None, interrupted: Callable[[], bool] = lambda: False
    ) -> list[str]:
        source = split.source_text()
        starts = split.document_starts.tolist() if self.saved.context else range(len(source))
        spans = itertools.pairwise([*starts, len(source)])
        # By length, for an even load on the ranks and for chunks that end together.
        mine = self.world.shard(sorted(spans, key=lambda s: sum(map(len, source[s[0] : s[1]]))))
        translator = Translator(self.saved)
        lines: list[tuple[int, str]] = []
        per_chunk = max(1, CHUNK_SENTENCES * len(starts) // len(source))
        for offset in range(0, len(mine), per_chunk):
            if interrupted():
                break
            chunk = mine[offset : offset + per_chunk]
            numbers = [number for span in chunk for number in range(*span)]
            documents = [source[first:stop] for first, stop in chunk]
            found = translator.candidates(documents, [n + 1 for n in numbers], beam=beam)
            translations = [candidates[0].text for document in found for candidates in document]
            lines += zip(numbers, translations, strict=True)
        return [line for _, line in sorted(itertools.chain(*self.world.gather(lines)))]

    def score(self, split: Split, lines: list[str]) -> dict[str, Any]:
        starts = split.document_starts.tolist() if split.has_documents else None
        references, language = split.reference_text(), self.saved.target_lang
        return self.world.first(lambda: score(lines, references, language, starts))

    @torch.no_grad()
    def _teacher_forced(self, split: Split, interrupted: Callable[[], bool]) -> dict[str, Any]:
        network, device = self.saved.network.eval(), self.world.device
        batches = evaluation_batches(split, self.saved.context, self.config.micro_batch_tokens)
        sums = torch.zeros(3, dtype=torch.float64, device=device)
        for spans in self.world.shard(batches):
            if interrupted():
                break
            batch = make_batch(split.windows(spans), network.topology).to(device)
            sums += torch.stack([t.double() for t in network(batch, self.config.label_smoothing)])
        tokens = int(split.target.lengths.sum()) + len(split)
        loss, nll, accuracy = (self.world.sum(sums) / tokens).tolist()
        return {
            "loss": loss,
            "nll": nll,
            "perplexity": math.exp(min(nll, 700)),
            "accuracy": accuracy,
        }
