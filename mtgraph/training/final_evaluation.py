"""The end of a run: choose the model on the dev set, then translate and score the test set."""

import logging
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mtgraph import memory, storage
from mtgraph.config.run import RunConfig
from mtgraph.data.store import Split
from mtgraph.decoding.translator import Translator
from mtgraph.evaluation.contrastive import evaluate_contrastive
from mtgraph.model.folder import (
    FORMAT_VERSION,
    RESULTS,
    TEST_HYPOTHESES,
    TEST_REFERENCES,
    TEST_SOURCES,
)
from mtgraph.model.stored import average_weights
from mtgraph.runs.metrics_log import describe
from mtgraph.training import checkpoints
from mtgraph.training.state import merit
from mtgraph.training.trainer import Trainer

log = logging.getLogger(__name__)
PRINTED_SAMPLES, TRACKED_SAMPLES = 3, 20


def finish(trainer: Trainer, command: str, overrides: list[str]) -> dict[str, Any]:
    """Write model/, test.hyp and, last of all, results.json."""
    world, progress, data = trainer.world, trainer.progress, trainer.data
    steps, dev = _choose_model(trainer)
    world.first(trainer.publish)
    results: dict[str, Any] = {
        "steps": progress.step,
        "epochs": progress.epoch + progress.step_in_epoch / trainer.steps_per_epoch,
        "ended_by": trainer.limit_reached(),
        "skipped_steps": trainer.state.stability.skipped,
        "seconds": progress.seconds,
        "tokens_per_second": progress.total.tokens_per_second,
        "processes": world.size,
        "parameters": sum(weight.numel() for weight in trainer.saved.network.parameters()),
        "model_steps": steps,
        "dev": {key: value for key, value in dev.items() if key != "step"},
        "test": None if data.test is None else _test(trainer, data.test),
    }
    if path := data.contrastive:
        translator = Translator(trainer.saved)
        results["contrastive"] = world.first(lambda: evaluate_contrastive(translator, path))
    results["peak_memory_bytes"] = int(world.max([memory.peak_memory()[world.device.type]])[0])
    results |= {"command": command, "overrides": overrides, "checksums": data.checksums}
    results |= finishing_settings(trainer.config)
    world.first(lambda: storage.write_json(trainer.run_dir / RESULTS, results, FORMAT_VERSION))
    return results


def finishing_settings(config: RunConfig) -> dict[str, Any]:
    """If these change, a finished run needs no more steps, but new results."""
    return {"decoding": asdict(config.decoding), "average_last": config.trainer.average_last}


def read_results(run_dir: Path) -> dict[str, Any] | None:
    try:
        return storage.read_json(run_dir / RESULTS, FORMAT_VERSION)
    except storage.DamagedError:
        return None


def announce(results: dict[str, Any], run_dir: Path) -> None:
    if test := results["test"]:
        log.info("Test BLEU %.2f  chrF %.2f  %s", test["bleu"], test["chrf"], test["signature"])
    if contrastive := results.get("contrastive"):
        log.info("Contrastive accuracy %.1f%%", contrastive["accuracy"])
    log.info("Translate with: python -m mtgraph translate %s", shlex.quote(str(run_dir)))


def _choose_model(trainer: Trainer) -> tuple[list[int], dict[str, Any]]:
    """Load the best of the last checkpoint, the best one and the average; its steps and scores."""
    world, progress, run_dir = trainer.world, trainer.progress, trainer.run_dir
    last = progress.latest_dev if progress.is_evaluated else trainer.score_dev()
    assert last is not None
    if not progress.is_evaluated:
        trainer.reporter.dev_row(
            last, not progress.best_dev or merit(last) > merit(progress.best_dev)
        )
    candidates = [([progress.step], last)]
    if best := progress.best_dev:
        folder = checkpoints.folder_of(run_dir, best["step"])
        if world.first(lambda: checkpoints.is_whole(folder)):
            candidates.append(([best["step"]], best))

    def steps_to_average() -> list[int]:
        return list(
            map(checkpoints.step_of, checkpoints.to_average(run_dir, trainer.config.trainer))
        )

    if len(steps := world.first(steps_to_average)) > 1:
        _load_average(trainer, steps)
        average = trainer.score_dev()
        assert average is not None
        log.info("average of the last %d checkpoints  %s", len(steps), describe(average))
        candidates.append((steps, average))
    steps, scores = max(candidates, key=lambda candidate: merit(candidate[1]))
    _load_average(trainer, steps)
    kind = "the average of steps" if len(steps) > 1 else "step"
    log.info("The model is %s %s.", kind, ", ".join(map(str, steps)))
    return steps, scores


def _load_average(trainer: Trainer, steps: list[int]) -> None:
    network = trainer.saved.network
    if trainer.world.is_first:
        folders = [checkpoints.folder_of(trainer.run_dir, step) for step in steps]
        network.load_state_dict(average_weights(folders))
    trainer.world.copy_from_first(network.state_dict().values())


def _test(trainer: Trainer, test: Split) -> dict[str, Any]:
    log.info("Translating %d test sentences.", len(test))
    lines = trainer.scorer.translate(test, beam=None)
    texts = {
        TEST_SOURCES: test.source_text(),
        TEST_REFERENCES: test.reference_text(),
        TEST_HYPOTHESES: lines,
    }

    def write() -> None:
        for name, text in texts.items():
            storage.write_text(trainer.run_dir / name, "".join(f"{line}\n" for line in text))

    trainer.world.first(write)
    triples = list(zip(*texts.values(), strict=True))
    samples = triples[:: max(1, len(triples) // TRACKED_SAMPLES)][:TRACKED_SAMPLES]
    if trainer.reporter.tracker:
        trainer.reporter.tracker.show_samples(samples)
    for sample in samples[:PRINTED_SAMPLES]:
        log.info("\n  source     %s\n  reference  %s\n  output     %s", *sample)
    log.info("")
    return trainer.scorer.score(test, lines)
