"""How to search: a model's own decoding settings, and what one call adds to them."""

from dataclasses import dataclass

import numpy as np

from mtgraph.config.checks import Checks
from mtgraph.config.model import DECODING_LIMITS, DecodingConfig

# More hypotheses a sentence than this get fewer sentences a batch, to keep the memory level.
USUAL_WIDTH = 5


@dataclass
class Options(DecodingConfig):
    """The settings of one search: the model's `decoding` keys, and those that only a call has."""

    n_best: int = 1
    # Draw the n_best candidates at random, instead of searching for them.
    sample: bool = False
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 1
    # Put first the candidate that agrees most with the others, by `mbr_metric`.
    mbr: bool = False
    mbr_metric: str = "chrf"
    # A line of more tokens than this is translated sentence by sentence.
    sentence_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check = Checks("", self)
        check.at_least(1, "n_best", "top_k")
        check.at_least(0, "seed", "sentence_tokens")
        widest = DECODING_LIMITS["beam"]
        check.that("n_best", self.n_best <= widest, f"The limit is {widest:,}.")
        check.positive("temperature", "top_p")
        check.that("top_p", (self.top_p or 1) <= 1, "Use 1 or less.")
        check.that("n_best", self.n_best > 1 or not self.mbr, "MBR needs 2 or more candidates.")
        check.that("mbr_metric", self.mbr or self.mbr_metric == "chrf", "Ask for `mbr` too.")
        for key, is_set in [
            ("temperature", self.temperature != 1),
            ("top_k", self.top_k is not None),
            ("top_p", self.top_p is not None),
        ]:
            check.that(key, self.sample or not is_set, "It shapes sampling: ask for `sample` too.")

    @property
    def width(self) -> int:
        """Hypotheses alive at once for each sentence."""
        return self.n_best if self.sample else max(self.beam, self.n_best)

    def cost(self, lengths: list[int]) -> int:
        """What a window with these source lengths takes of `batch_tokens`.

        One sentence has a beam at a time, and the others are stored once. So it is the longest
        sentence, or the total over the width if that is more, and scaled up for wide beams.
        """
        tokens = max(max(lengths), sum(lengths) // self.width) + 1
        return tokens * max(self.width, USUAL_WIDTH) // USUAL_WIDTH

    def step_limit(self, source_tokens: int) -> int:
        """The most steps that a translation may take, its EOS included."""
        longest = int(self.max_length_ratio * source_tokens) + self.max_length_extra
        return max(longest, self.min_length) + 1

    def penalty(self, length: np.ndarray | int) -> np.ndarray | float:
        return ((self.length_offset + length) / (self.length_offset + 1)) ** self.length_penalty
