"""From documents of token ids to their translations or scores. A call leaves nothing behind."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from mtgraph.data.recall import Match
from mtgraph.data.sampler import budget_cuts
from mtgraph.data.windows import Window
from mtgraph.decoding.decoder import Decoder
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Planner, Reading, Sentence
from mtgraph.decoding.search import Hypothesis, NaNError, Search, Task, Vocabulary
from mtgraph.errors import UserError, suggest
from mtgraph.graphs.edges import bounds
from mtgraph.memory import is_exhausted
from mtgraph.model.prompts import within_reach

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
# Searches for the sentences in hand. It may be called again, with other forced tokens or options.
SearchFunction = Callable[[Sequence[Task], Options], list[list[Hypothesis]]]
# Gives the hypotheses of the sentences in hand, which are also given by their numbers in the call.
# The first of each becomes the context of what follows.
Policy = Callable[[SearchFunction, list[Task], list[int]], list[list[Hypothesis]]]

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Without an encoder, a sentence takes no memory until its search starts. So this many batches of
# them wait together, and those that finish make room for others.
WAITING_BATCHES = 16


@dataclass(frozen=True)
class Engine(Planner):
    """A planner that also runs its readings, by the mean of its networks' probabilities.

    precision: of the search on a GPU.
    """

    _: KW_ONLY
    vocabulary: Vocabulary
    precision: str = "fp32"

    def generate(
        self,
        documents: Sequence[Sequence[Sentence]],
        options: Options,
        policy: Policy | None = None,
        readings: Sequence[Reading] = (),
    ) -> list[list[Hypothesis]]:
        """The hypotheses of each sentence, through all documents. readings: their plan."""
        sentences, precision = list(chain(*documents)), self.precision
        found: list[list[Hypothesis]] = [[] for _ in sentences]
        policy = policy or (lambda search, tasks, _: search(tasks, options))
        translate = partial(self._translate, sentences, found, options, policy)
        with self.inference():
            for wave in self.waves(readings or self.plan(documents, options)):
                costs = [self._cost(self.sentences(r, sentences), options) for r in wave]
                for batch in cost_batches(costs, WAITING_BATCHES * options.batch_tokens):
                    precision = _safely(translate, [wave[index] for index in batch], precision)
        return found

    def score(self, windows: Sequence[Window], batch_tokens: int) -> list[float]:
        """One log-probability for each own target sentence, through all windows."""
        return [float(own.sum()) for own in self.token_scores(windows, batch_tokens)]

    def token_scores(self, windows: Sequence[Window], batch_tokens: int) -> list[np.ndarray]:
        """For each of those sentences: [tokens + 1], of each token and of the end."""
        if self.networks[0].slides:
            config = self.networks[0].config
            windows = [part for w in windows for part in within_reach(w, self.framing, config)]
        costs = [window.cost for window in windows]
        with self.inference():
            return list(chain(*in_batches(self._score, windows, costs, batch_tokens)))

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No dropout and no gradient, and a message if memory runs out."""
        in_training = [network for network in self.networks if network.training]
        for network in in_training:
            network.eval()
        # Autocast keeps the cast of a weight from step to step only if it requires a gradient.
        casts = [n for n in self.networks if self.precision != "fp32" and n.has_fixed_weights]
        frozen = [w for network in casts for w in network.parameters() if not w.requires_grad]
        for weight in frozen:
            weight.requires_grad_()
        try:
            # A replayed step goes by tensors' versions, which inference mode does not count.
            with torch.inference_mode(False), torch.no_grad():
                yield
        except (RuntimeError, MemoryError) as error:
            if not is_exhausted(error):
                raise
            raise UserError(
                "Out of memory in decoding. Lower --batch-tokens or --beam (in training, "
                "decoding.batch_tokens or decoding.beam), or read less of a long document at once."
            ) from None
        finally:
            for network in in_training:
                network.train()
            for weight in frozen:
                weight.requires_grad_(False)

    def _cost(self, window: list[Sentence], options: Options) -> int:
        """Against WAITING_BATCHES times the budget. The factor cancels for all that cannot wait."""
        can_wait = len(window) == 1 and not self.networks[0].config.encoder_layers
        return options.cost([len(s.ids) for s in window]) * (1 if can_wait else WAITING_BATCHES)

    def _translate(
        self,
        sentences: list[Sentence],
        found: list[list[Hypothesis]],
        options: Options,
        policy: Policy,
        windows: list[Reading],
    ) -> None:
        """Fill `found`: the first own sentences of all windows together, then the second ones."""
        parts = [self.sentences(window, sentences) for window in windows]
        ids = [[sentence.ids for sentence in own] for own in parts]
        annotations: Any = parts[0][0].annotation and [[s.annotation for s in own] for own in parts]
        decoders = [
            Decoder(n, ids, options.width, self.framing, annotations) for n in self.networks
        ]
        current, stops = np.array([(window.own.start, window.own.stop) for window in windows]).T

        def search(tasks: Sequence[Task], options: Options) -> list[list[Hypothesis]]:
            return Search(decoders, self.vocabulary, tasks, options).run()

        def translation(match: Match) -> list[int]:
            if match.is_remembered:
                return self.remembered(match)[1]
            # Without target context it may be untranslated, and is not read.
            return found[match.number][0].ids if found[match.number] else []

        def commit(done: dict[int, Match]) -> None:
            """done: by window."""
            chosen = list(map(translation, done.values()))
            for decoder in decoders:
                decoder.commit(list(done), chosen)

        for place in range(max(len(window.read) for window in windows)):
            commit({n: w.read[place] for n, w in enumerate(windows) if place < len(w.read)})
        while (active := np.flatnonzero(current < stops)).size:
            numbers, tasks = current[active].tolist(), []
            for window, number in zip(active.tolist(), numbers, strict=True):
                sentence = sentences[number]
                limit = self.step_limit(sentence, options)
                tasks.append(Task(window, sentence.ids, limit, sentence.forced[:limit]))
            for number, hypotheses in zip(numbers, policy(search, tasks, numbers), strict=True):
                found[number] = hypotheses
            if goes_on := np.flatnonzero(current + 1 < stops).tolist():
                commit({n: Match(0, False, current[n]) for n in goes_on})
            current = current + 1

    def _score(self, windows: list[Window]) -> list[list[np.ndarray]]:
        members = []
        for network in self.networks:
            batch = network.batch(windows, self.framing)
            members.append(network(batch.to(network.device)))
        of_tokens = torch.stack(members).double().logsumexp(0) - math.log(len(members))
        of_sentences = iter(np.split(of_tokens.cpu().numpy(), bounds(batch.label_counts)[1:-1]))
        return [[next(of_sentences) for _ in w.target[w.context :]] for w in windows]


def search_precision(wish: str, device: torch.device, overflows_fp16: bool) -> str:
    """fp16 rounds eight times as finely as bf16, but some models' states outgrow its range."""
    if wish not in ("auto", *PRECISIONS):
        raise UserError(f"There is no precision {wish}. {suggest(wish, ['auto', *PRECISIONS])}")
    if device.type != "cuda" and wish not in ("auto", "fp32"):
        raise UserError(f"{wish} runs on a GPU only, not on {device}. Leave out the precision.")
    if wish != "auto":
        return wish
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if overflows_fp16:
        return "bf16" if generation >= 8 else "fp32"
    return "fp16" if generation >= 7 else "fp32"


def in_batches(
    work: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    costs: Sequence[int],
    budget: int,
) -> list[Result]:
    """Each item's result, in the items' order."""
    results: dict[int, Result] = {}
    for batch in cost_batches(costs, budget):
        results.update(zip(batch, work([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def cost_batches(costs: Sequence[int], budget: int) -> list[list[int]]:
    """The indices of each batch. The costliest go first, to fail early."""
    order = sorted(range(len(costs)), key=lambda index: -costs[index])
    cuts = budget_cuts([costs[index] for index in order], budget)
    return [order[start:stop] for start, stop in pairwise(cuts)]


def _safely(translate: Callable[[list[Item]], None], batch: list[Item], precision: str) -> str:
    """Go on in halves if a GPU's memory runs out, and in fp32 on an overflow, which is returned."""
    try:
        is_half = precision != "fp32"
        autocast = partial(torch.autocast, "cuda", PRECISIONS[precision], cache_enabled=True)
        with autocast() if is_half else nullcontext():
            translate(batch)
        return precision
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise
        parts = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
    except NaNError:
        if precision == "fp32":
            raise
        log.warning(f"The model overflows in {precision}, so the search goes on in fp32.")
        parts, precision = [batch], "fp32"
    for part in parts:  # Only here has the error let go of the first try's memory.
        precision = _safely(translate, part, precision)
    return precision
