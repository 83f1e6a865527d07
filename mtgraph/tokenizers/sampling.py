"""Other segmentations of the same text, by undoing merges at random. A form of BPE-dropout."""

import numpy as np

from mtgraph.errors import UserError
from mtgraph.tokenizers.protocol import Tokenizer
from mtgraph.tokenizers.sentencepiece import RESERVED, SentencePieceTokenizer


class SubwordSampler:
    """A random re-segmenter: with probability `rate` it halves a piece, and then each half."""

    def __init__(self, vocabulary: Tokenizer, rate: float) -> None:
        if not isinstance(vocabulary, SentencePieceTokenizer):
            raise UserError(
                "trainer.subword_sampling needs a vocabulary that mtgraph trained, and this one "
                "was imported. Set trainer.subword_sampling=0."
            )
        self.vocabulary, self.rate = vocabulary, rate
        learnt = range(RESERVED, len(vocabulary))
        ids = dict(zip(vocabulary.pieces(learnt), learnt, strict=True))
        # Merges are numbered in their order. Single characters come last, but are there first.
        age = {piece: -1 if len(piece) == 1 else number for piece, number in ids.items()}
        self.halves: dict[int, tuple[int, int]] = {}
        for piece, number in ids.items():
            cuts = [(piece[:n], piece[n:]) for n in range(1, len(piece))]
            if known := [(a, b) for a, b in cuts if a in ids and b in ids]:
                left, right = min(known, key=lambda cut: max(age[cut[0]], age[cut[1]]))
                self.halves[number] = ids[left], ids[right]

    def sample(self, sentence: np.ndarray, random: np.random.Generator) -> np.ndarray:
        waiting, sampled = sentence.tolist()[::-1], []
        while waiting:
            piece = waiting.pop()
            if piece in self.halves and random.random() < self.rate:
                waiting += self.halves[piece][::-1]
            else:
                sampled.append(piece)
        return np.array(sampled, dtype=sentence.dtype)

    def offsets(self, sampled: np.ndarray) -> np.ndarray:
        """Where the new tokens stand in their line, which they spell exactly."""
        ids = sampled.tolist()
        return self.vocabulary.offsets(self.vocabulary.decode([ids])[0], ids)
