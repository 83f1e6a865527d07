"""Scores on dev and test sets. The ranks divide the work, and each sentence counts once."""

import itertools
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

import torch

from mtgraph.config.directions import Direction
from mtgraph.config.training import TrainerConfig
from mtgraph.data.sampler import evaluation_batches
from mtgraph.data.store import Split
from mtgraph.distributed.sharding import Sharding
from mtgraph.evaluation.metrics import score
from mtgraph.metrics import metric_named
from mtgraph.metrics.metric import Metric
from mtgraph.model.stored import TranslationModel
from mtgraph.training.objective import smoothed
from mtgraph.translation.request import log_warnings
from mtgraph.translation.translator import Translator

T = TypeVar("T")


class _Interrupted(Exception):
    """The way out of an evaluation that a signal has cut short."""


def mean_scores(by_direction: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Each score's mean over the directions, and their own under "directions"."""
    each = list(by_direction.values())
    mean: dict[str, Any] = {}
    for key in (key for key in each[0] if key != "parts" and all(key in own for own in each)):
        values = [own[key] for own in each]
        if isinstance(values[0], str):  # Signatures differ where languages are tokenised apart.
            mean[key] = " ".join(dict.fromkeys(values))
        else:
            mean[key] = sum(values) if key == "sentences" else fmean(values)
    return mean | {"directions": by_direction}


@dataclass
class Validator:
    """The scorer of a model in training, on prepared dev and test sets."""

    model: TranslationModel
    config: TrainerConfig
    sharding: Sharding

    def __post_init__(self) -> None:
        self.world = self.sharding.world
        if self.config.best_metric != "bleu":  # If it cannot be had, say so before training.
            self.world.on_rank_zero(lambda: self._best_metric([]).name)

    def evaluate(
        self, split: Split, interrupted: Callable[[], bool] = lambda: False
    ) -> dict[str, Any] | None:
        """Loss, perplexity, accuracy and greedy BLEU; None if any rank was interrupted."""
        if split.by_direction:
            return self._evaluate_directions(split, interrupted)

        def work() -> tuple[torch.Tensor, list[tuple[int, str]]]:
            sums = self._own_loss_sums(split)
            return sums, self._own_translations(split, beam=1) if sums.isfinite().all() else []

        found = self.run(work, interrupted)
        if any(self.world.gather(interrupted())) or not found:
            return None
        sums, lines = self.world.sum(found[0]), found[1]
        loss, nll, accuracy = (sums[:3] / sums[3]).tolist()
        perplexity = math.exp(min(nll, 700))
        scores = {"loss": loss, "nll": nll, "perplexity": perplexity, "accuracy": accuracy}
        if math.isfinite(loss):
            everyones = self._gather(lines)
            scores["bleu"] = self.world.on_rank_zero(lambda: self.score(split, everyones)["bleu"])
            if self.config.best_metric != "bleu":
                scores |= self.world.on_rank_zero(lambda: self._selection(split, everyones))
        return scores

    @torch.no_grad()
    def run(self, work: Callable[[], T], interrupted: Callable[[], bool] = bool) -> T | None:
        """Do this rank's work with the model in eval mode. A signal ends it at the next pass."""
        network = self.model.network

        def check(*_: Any) -> None:
            if interrupted():
                raise _Interrupted

        def guarded() -> T | None:
            with suppress(_Interrupted):
                return work()
            return None

        with ExitStack() as undo:
            undo.callback(network.train, network.training)
            for stack in network.eval().encoder_layers, network.decoder_layers:
                undo.enter_context(stack.register_forward_pre_hook(check, prepend=True))
            return self.sharding.run(guarded)

    def directed(self, direction: Direction) -> "Validator":
        return replace(self, model=self.model.directed(*direction))

    def translate(self, split: Split) -> list[str]:
        return self._gather(self.run(lambda: self._own_translations(split, beam=None)) or [])

    def score(self, split: Split, lines: list[str]) -> dict[str, Any]:
        starts = split.document_starts.tolist() if split.has_documents else None
        return score(lines, split.reference_texts(), self.model.target_lang, starts)

    def score_parts(self, split: Split, lines: list[str]) -> dict[str, dict[str, Any]]:
        """The scores of each corpus that the split was pooled from, by its name."""
        streams, scores = split.reference_texts(), {}
        for part in split.parts:
            own = slice(part.lines.start, part.lines.stop)
            references = [stream[own] for stream in streams[: len(part.references)]]
            starts = [n - own.start for n in split.document_starts.tolist() if n in part.lines]
            documents = starts if len(starts) < len(part.lines) else None
            scores[part.name] = score(lines[own], references, self.model.target_lang, documents)
        return scores

    def _evaluate_directions(
        self, split: Split, interrupted: Callable[[], bool]
    ) -> dict[str, Any] | None:
        each = {}
        for direction, own in split.by_direction.items():
            if (scores := self.directed(direction).evaluate(own, interrupted)) is None:
                return None
            each[str(direction)] = scores
        mean = mean_scores(each)
        return mean | {"perplexity": math.exp(min(mean["nll"], 700))}

    def _selection(self, split: Split, lines: list[str]) -> dict[str, Any]:
        """The score by trainer.best_metric, and as `selection` so signed that more is better."""
        references = split.reference_texts()
        metric = self._best_metric(references[0])
        value = metric.score(metric.statistics(split.source_text(), lines, references))
        return {"best_metric": metric.name, metric.name: value, "selection": metric.sign * value}

    def _best_metric(self, references: list[str]) -> Metric:
        name, device = self.config.best_metric, str(self.world.device)
        return metric_named(name, self.model.target_lang, references, device=device)

    def _own_loss_sums(self, split: Split) -> torch.Tensor:
        """[loss, nll, correct labels, labels] of this rank's batches."""
        network, device = self.model.network, self.world.device
        tokens = self.config.micro_batch_tokens
        batches = evaluation_batches(split, self.model.context, tokens, self.model.overlap)
        sums = torch.zeros(4, dtype=torch.float64, device=device)
        weights = smoothed(self.config.label_smoothing, len(network.output_matrix))
        for bounds in self.world.shard(batches):
            batch = network.batch(split.windows(bounds), self.model.subwords.framing)
            batch = batch.to(device)
            inputs = network.head_inputs(network.label_states(batch))
            of_label, of_all, best = network.head.log_probs(inputs, batch.labels).double().T
            loss = -(weights[0] * of_label + weights[1] * of_all)
            sums += torch.stack([loss, -of_label, of_label >= best, torch.ones_like(loss)]).sum(1)
        return sums

    def _own_translations(self, split: Split, beam: int | None) -> list[tuple[int, str]]:
        """This rank's share, each with its line's index."""
        source = split.source_text()
        starts = split.document_starts.tolist() if self.model.context else range(len(source))
        bounds = itertools.pairwise([*starts, len(source)])
        # By length, for an even load on the ranks.
        mine = self.world.shard(sorted(bounds, key=lambda b: sum(map(len, source[b[0] : b[1]]))))
        indices = [index for first, stop in mine for index in range(first, stop)]
        documents = [source[first:stop] for first, stop in mine]
        translator = Translator(self.model).without_references(split.reference_texts())
        found = translator.translations(documents, [n + 1 for n in indices], beam=beam)
        lines = list(itertools.chain(*found))
        if beam is None:  # The test set. A half-trained model would have a warning at each dev run.
            log_warnings(lines)
        translations = [line.candidates[0].text for line in lines]
        return list(zip(indices, translations, strict=True))

    def _gather(self, lines: list[tuple[int, str]]) -> list[str]:
        return [line for _, line in sorted(itertools.chain(*self.world.gather(lines)))]
