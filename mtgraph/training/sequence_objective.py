"""Runs a loss on whole translations, and gives it the model's samples, scores and rewards."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property
from itertools import accumulate, chain, groupby, islice, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtgraph import storage
from mtgraph.config.directions import Direction
from mtgraph.config.run import RunConfig
from mtgraph.data.preferences import stored_preferences
from mtgraph.data.prepare import PreparedData
from mtgraph.data.sampler import evaluation_batches
from mtgraph.data.windows import Window
from mtgraph.decoding.engine import Engine, SearchFunction
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Reading, Sentence
from mtgraph.decoding.search import Hypothesis, Task
from mtgraph.errors import UserError
from mtgraph.metrics import metric_named
from mtgraph.metrics.metric import Metric
from mtgraph.model.folder import list_checkpoints
from mtgraph.model.tensor_files import read_tensors, write_tensors
from mtgraph.runs.progress import Figures, StepSums
from mtgraph.targets import reported
from mtgraph.training.loader import Loader, MicroBatch, Shard
from mtgraph.training.objective import Loss, Objective, check_losses, loss_target
from mtgraph.training.precision import Precision
from mtgraph.translation.constraints import ConstraintEncoder

log = logging.getLogger(__name__)
INITIAL = "initial_log_probs"
Ids = tuple[int, ...]
Translations = Sequence[Sequence[str]]  # The same number for each sentence.
NO_PREFERENCES = (
    "This loss needs a better and a worse translation, and the training data has none that differ "
    "in this direction. Give a file with the fields source, chosen and rejected. `mtgraph prefer` "
    "makes one."
)


class Encoded(str):
    """A text that knows its tokens, so that a sample is scored as it was drawn.

    is_cut: the limit ended it. Its end is not scored, or a penalty would teach loops not to end.
    """

    ids: Ids
    is_cut = False


class Sentences:
    """The sentences of a micro-batch, without those that are only context.

    In a document, the k-th translation of a sentence follows the k-th translations of those before
    it. Sentences that are only context keep their references.
    """

    def __init__(self, objective: "SequenceObjective", bounds: np.ndarray, step: int) -> None:
        self.step, self.lines = step, _own_lines(bounds)
        self.figures: dict[str, Any] = {}
        self._objective, self._windows = objective, objective.loader.split.windows(bounds)
        self._subwords, self._device = objective.subwords, objective.world.device

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def sources(self) -> list[str]:
        ids = [own.tolist() for w in self._windows for own in w.source[w.context :]]
        return self._subwords.source.decode(ids)

    @cached_property
    def references(self) -> list[str]:
        return self._texts([own.tolist() for w in self._windows for own in w.target[w.context :]])

    @cached_property
    def preferences(self) -> list[list[str]]:
        """[chosen, rejected] for each sentence. One that has none has its reference twice."""
        if not self._objective.has_preferences:
            raise UserError(NO_PREFERENCES)
        return [self._texts(self._objective.preference(line)) for line in self.lines]

    @property
    def mean_length(self) -> float:
        """Over the whole step, the tokens of a chosen translation or else of a reference."""
        return self._objective.mean_length

    def sample(self, count: int, **settings: Any) -> list[list[str]]:
        """`count` translations of each sentence. settings: temperature, top_k and top_p."""
        config = self._objective.config
        options = replace(self._objective.options, n_best=count, **settings)
        # A search has one context, so translations that follow their own need a search each.
        searches = count if config.dataset.context and config.model.target_context else 1
        seeds = np.random.SeedSequence([config.seed, self.step]).generate_state(searches).tolist()
        drawn = [self._draw(replace(options, n_best=count // searches, seed=n)) for n in seeds]
        samples = [list(chain(*own)) for own in zip(*drawn, strict=True)]
        return [self._texts([h.ids for h in own], [h.is_cut for h in own]) for own in samples]

    def log_probs(self, translations: Translations) -> Tensor:
        """[sentences, translations], each of all its tokens and its end, with the gradient."""
        return self._score(self._ids(translations), self._are_cut(translations))

    def lengths(self, translations: Translations) -> Tensor:
        """[sentences, translations], the tokens that `log_probs` adds up."""
        closed = self._subwords.framing.closed
        sizes = [[len(closed(ids)[0]) + 1 for ids in own] for own in self._ids(translations)]
        return torch.tensor(sizes, device=self._device) - self._are_cut(translations)

    def rewards(self, translations: Translations, metric: str) -> Tensor:
        """[sentences, translations], against the references. More is better, and 100 BLEU is 1.

        Their mean, the length ratio and an example go into the log.
        """
        count, scores = len(self._ids(translations)[0]), []
        directions = [self._objective.place(line)[0] for line in self.lines]
        for direction, group in groupby(range(len(self)), directions.__getitem__):
            scorer, own = self._objective.metric(metric, direction), list(group)
            sources, references = (
                [texts[n] for n in own for _ in range(count)]
                for texts in (self.sources, self.references)
            )
            hypotheses = [text for n in own for text in translations[n]]
            with torch.autocast(self._device.type, enabled=False):
                statistics = scorer.statistics(sources, hypotheses, [references])
            scores.append(scorer.sign * scorer.sentence_scores(statistics) / scorer.unit)
        rewards = torch.from_numpy(np.concatenate(scores)).float().view(len(self), count)
        self.log(reward=rewards)
        characters = sum(map(len, chain(*translations))), count * sum(map(len, self.references))
        self.figures |= {
            "length_ratio": characters,
            "source": self.sources[0],
            "reference": str(self.references[0]),
            "best_sample": str(translations[0][int(rewards[0].argmax())]),
            "worst_sample": str(translations[0][int(rewards[0].argmin())]),
        }
        return rewards.to(self._device)

    def log(self, **values: Tensor | float) -> None:
        """Put the mean of each into the run's metrics."""
        for name, value in values.items():
            numbers = torch.as_tensor(value).detach()
            self.figures[name] = numbers.double().sum(), numbers.numel()

    def _texts(self, ids: list[list[int]], are_cut: Sequence[bool] = ()) -> list[str]:
        texts = list(map(Encoded, self._subwords.target.decode(ids)))
        for text, own, is_cut in zip(texts, ids, are_cut or repeat(False), strict=False):
            text.ids, text.is_cut = tuple(own), is_cut
        return list(texts)

    def _are_cut(self, translations: Translations) -> Tensor:
        flags = [[isinstance(t, Encoded) and t.is_cut for t in own] for own in translations]
        return torch.tensor(flags, dtype=torch.long, device=self._device)

    def _ids(self, translations: Translations) -> list[list[Ids]]:
        counts = {0 if isinstance(own, str) else len(own) for own in translations}
        if len(translations) != len(self) or len(counts) > 1 or 0 in counts:
            raise UserError(
                f"{self._objective.target} must give a list of translations for each sentence, "
                "and all lists must be equally long."
            )
        plain = [text for text in chain(*translations) if not isinstance(text, Encoded)]
        encoded = map(tuple, self._subwords.target.encode(plain))
        return [
            [text.ids if isinstance(text, Encoded) else next(encoded) for text in own]
            for own in translations
        ]

    def _by_window(self, items: Sequence[Any]) -> Iterator[tuple[Window, list[Any]]]:
        rest = iter(items)
        return ((w, list(islice(rest, len(w.source) - w.context))) for w in self._windows)

    def _score(self, ids: list[list[Ids]], are_cut: Tensor) -> Tensor:
        """One pass over a copy of each window for each of its distinct translations."""
        copies, rows, count = [], [], 0
        for window, own in self._by_window(ids):
            firsts: dict[tuple[Ids, ...], int] = {}
            for column in zip(*own, strict=True):
                if column not in firsts:
                    firsts[column], count = count, count + len(column)
                    target = [np.array(sentence, np.int64) for sentence in column]
                    copies.append(replace(window, target=window.target[: window.context] + target))
            rows += [[firsts[c] + n for c in zip(*own, strict=True)] for n in range(len(own))]
        network = self._objective.network
        batch = network.batch(copies, self._subwords.framing)
        # A stack recomputes only while it is in training. Its layers stay without dropout.
        network.encoder_layers.training = network.decoder_layers.training = True
        of_tokens, sizes = network(batch.to(self._device)), torch.from_numpy(batch.label_counts)
        network.encoder_layers.training = network.decoder_layers.training = False
        left = (sizes[:, None] - torch.arange(int(sizes.max()))).to(self._device)
        padded = of_tokens.new_zeros(left.shape).masked_scatter(left > 0, of_tokens)
        own_rows = torch.tensor(rows)
        return padded[own_rows].where(left[own_rows] > are_cut[..., None], 0).sum(2)

    def _draw(self, options: Options) -> list[list[Hypothesis]]:
        """[sentences][n_best]"""
        found: dict[int, list[list[Hypothesis]]] = {}
        framings = [window.framing or self._subwords.framing for window in self._windows]
        for framing in dict.fromkeys(framings):
            numbers = [n for n, own in enumerate(framings) if own == framing]
            windows = [self._windows[n] for n in numbers]
            engine = Engine(
                [self._objective.network], framing, vocabulary=self._objective.vocabulary
            )
            drawn = iter(_draw(engine, windows, options))
            for number, window in zip(numbers, windows, strict=True):
                found[number] = list(islice(drawn, len(window.source)))[window.context :]
        return [own for number in sorted(found) for own in found[number]]


class _Trial(Sentences):
    """Made-up samples and scores, so that a faulty loss is refused before the run begins."""

    def _draw(self, options: Options) -> list[list[Hypothesis]]:
        targets = [ids.tolist() for w in self._windows for ids in w.target[w.context :]]
        return [[Hypothesis(ids[: n + 1], 0.0) for n in range(options.n_best)] for ids in targets]

    def _score(self, ids: list[list[Ids]], are_cut: Tensor) -> Tensor:
        return -1 - torch.rand(len(ids), len(ids[0]), device=self._device, requires_grad=True)


class SequenceObjective(Objective):
    """A loss that takes `batch`. A step's loss is the mean over its sentences."""

    def __init__(
        self, config: RunConfig, data: PreparedData, loader: Loader, run: Callable
    ) -> None:
        self.run = run  # Lets a sharded network work outside a step.
        self.config, self.subwords, self.loader = config, data.subwords, loader
        self.network, self.world = loader.network, loader.world
        self.target = loss_target(config.loss or {})
        self.options = Options(**asdict(config.decoding), sample=True)
        self.data = data.by_direction or {config.dataset.directions[0]: data}
        self.starts = np.cumsum([0, *(len(own.train) for own in self.data.values())])
        self.preferences = {key: stored_preferences(own.train) for key, own in self.data.items()}
        self.has_preferences = any(
            not np.array_equal(own.source[line], own.target[line])
            for own in filter(None, self.preferences.values())
            for line in range(len(own))
        )
        self.metric = cache(self._metric)
        lang, end = config.dataset.target_lang, data.subwords.framing.end
        self.vocabulary = ConstraintEncoder(data.subwords.target, lang, end)
        self.initial, self.mean_length, self.weight = torch.zeros(len(data.train), 2), 1.0, 1.0
        self.logged: list[dict[str, Any]] = []
        self.logged_before = 0
        self._check()

    def start(self, step: int, precision: Precision) -> None:
        """Score the preferences under the model that the run starts from, once for all."""
        if INITIAL not in self.target.takes:
            return
        path = Path(self.config.run_dir, f"{INITIAL}.safetensors")
        if self.world.on_rank_zero(lambda: path.exists() and bool(list_checkpoints(path.parent))):
            self.initial = read_tensors(path)[INITIAL]
        elif step:
            raise storage.DamagedError(f"{path} is missing. Restore it, or set another run_dir.")
        else:
            log.info(f"Scoring {len(self.initial):,} preferences with the initial model.")
            with torch.no_grad(), precision.matmuls(), precision.autocast(self.world.device):
                self.run(self._score_preferences)
            self.initial = self.world.sum(self.initial.to(self.world.device)).cpu()
            self.world.on_rank_zero(lambda: write_tensors(path, {INITIAL: self.initial}))

    def begin(self, shard: Shard) -> None:
        self.network.eval()  # Dropout would score another model than the one that is compared.
        lines = [line for own in shard.micro_batches for line in _own_lines(own.bounds)]
        closed = self.subwords.framing.closed
        tokens = sum(len(closed(self.preference(line)[0])[0]) + 1 for line in lines)
        sentences, tokens = np.sum(self.world.gather([len(lines), tokens]), 0).tolist()
        # The trainer divides by the step's tokens.
        self.mean_length, self.weight = tokens / sentences, shard.global_tokens / sentences
        self.logged_before = len(self.logged)

    def forget(self) -> None:
        del self.logged[self.logged_before :]

    def __call__(self, micro_batch: MicroBatch, step: int) -> Loss:
        batch = Sentences(self, micro_batch.bounds, step)
        total = self._losses(batch).sum() * self.weight
        is_first = not any(micro_batch.place)
        self.logged.append(
            {k: v for k, v in batch.figures.items() if is_first or type(v) is not str}
        )
        return Loss(total, torch.zeros_like(total))

    def figures(self) -> Figures:
        sums, logged, self.logged = StepSums(), self.logged, []
        mine = [
            {k: v if isinstance(v, str) else list(map(float, v)) for k, v in own.items()}
            for own in logged
        ]
        for own in chain(*self.world.gather(mine)):
            sums.add(StepSums(figures=own))
        return sums.figures

    def place(self, line: int) -> tuple[Direction, int]:
        """The direction of a training pair, and its line there."""
        number = int(self.starts.searchsorted(line, "right")) - 1
        return list(self.data)[number], line - int(self.starts[number])

    def preference(self, line: int) -> list[list[int]]:
        direction, line = self.place(line)
        if (own := self.preferences[direction]) and len(own.source[line]):
            return [own.source[line].tolist(), own.target[line].tolist()]
        return [self.data[direction].train.target[line].tolist()] * 2

    def _metric(self, name: str, direction: Direction) -> Metric:
        references = self.data[direction].dev.reference_text()
        return metric_named(name, direction.target, references, device=str(self.world.device))

    def _losses(self, batch: Sentences) -> Tensor:
        initial = self.initial[batch.lines].to(self.world.device)
        return self.target(batch=batch, step=batch.step, initial_log_probs=initial)

    def _score_preferences(self) -> None:
        self.network.eval()
        plan = self.loader.plan
        batches = evaluation_batches(
            plan.split, plan.context, plan.micro_batch_tokens, plan.overlap
        )
        for bounds in self.world.shard(batches):
            batch = Sentences(self, bounds, 0)
            self.initial[batch.lines] = batch.log_probs(batch.preferences).float().cpu()

    def _check(self) -> None:
        config, trainer = self.config, self.config.trainer
        is_varied = trainer.min_context or trainer.sentence_share or config.has_sentence_phase
        if INITIAL in self.target.takes and config.dataset.context and is_varied:
            raise UserError(
                "This loss scores each sentence once, so its window may not change. Set "
                "trainer.min_context=null trainer.sentence_share=0 trainer.sentence_phase=0."
            )
        if not config.init_from:
            log.warning("This loss refines a model that can translate. Set init_from.")
        batch = _Trial(self, np.array([[0, 0, 1]] * 3), 1)
        with torch.random.fork_rng([]), reported(self.target):
            check_losses(self.target, self._losses(batch), len(batch), "sentence")


def _own_lines(bounds: np.ndarray) -> list[int]:
    return [line for _, start, stop in bounds.tolist() for line in range(start, stop)]


def _draw(engine: Engine, windows: list[Window], options: Options) -> list[list[Hypothesis]]:
    """Samples for every sentence of the windows. One that is only context gets its reference."""
    given = [
        [Hypothesis(ids.tolist(), 0.0)] if n < window.context else None
        for window in windows
        for n, ids in enumerate(window.target)
    ]

    def policy(search: SearchFunction, tasks: list[Task], numbers: list[int]) -> Any:
        open_tasks = [task for task, n in zip(tasks, numbers, strict=True) if not given[n]]
        found = iter(search(open_tasks, options) if open_tasks else [])
        return [given[n] or next(found) for n in numbers]

    documents = [
        [
            Sentence(ids.tolist(), annotation=window.annotations[n] if window.annotations else None)
            for n, ids in enumerate(window.source)
        ]
        for window in windows
    ]
    spans = pairwise(accumulate(map(len, documents), initial=0))
    return engine.generate(documents, options, policy, [Reading([], range(*s)) for s in spans])
