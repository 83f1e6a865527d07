"""The end of a run: choose the model on the dev set, then translate and score the test set."""

import logging
import math
import shlex
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import yaml

from mtgraph import memory, migrations, storage
from mtgraph.config.checks import Role
from mtgraph.config.run import Job, RunConfig, dotted, role_of
from mtgraph.data.store import Split
from mtgraph.evaluation.contrastive import evaluate_contrastive
from mtgraph.model import folder as files
from mtgraph.model import lora
from mtgraph.model.stored import outside_targets
from mtgraph.redaction import redact, redacted
from mtgraph.runs import checkpoints, resume
from mtgraph.runs.metrics_log import describe
from mtgraph.runs.progress import selection_key
from mtgraph.training.stability import DivergedError
from mtgraph.training.trainer import Trainer
from mtgraph.training.validation import Validator, mean_scores
from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)
PRINTED_SAMPLES, TRACKED_SAMPLES = 3, 20
# Guessing evenly gives a loss of log(vocabulary). This many times that, the model is broken.
DIVERGED_LOSS = 10


def final_evaluation(trainer: Trainer, job: Job, code: str) -> dict[str, Any]:
    """Write model/, the test files and results.json. Earlier results stay until all is ready."""
    world, progress, data, model = trainer.world, trainer.progress, trainer.data, trainer.eval_model
    steps, dev = _choose_model(trainer)
    if dev["nll"] > DIVERGED_LOSS * math.log(len(model.subwords.target)):
        raise DivergedError(progress.step, f"its best dev loss is {dev['nll']:.3g}")
    # The test may be long, and a run that is killed in it must not keep an early model.
    has_results = world.on_rank_zero((trainer.run_dir / files.RESULTS).exists)
    if not has_results:
        trainer.state.save_model(model, steps)
    test, texts = _test(trainer, data.test) if data.test else (None, {})
    weights = list(trainer.state.network.named_parameters())
    results: dict[str, Any] = {
        "steps": progress.step,
        "epochs": trainer.epochs,
        "ended_by": trainer.limit_reached(),
        "skipped_steps": trainer.state.stability.skipped,
        "seconds": progress.seconds,
        "tokens_per_second": progress.total.tokens_per_second,
        "processes": world.size,
        "sharding": trainer.config.trainer.sharding,
        "precision": trainer.precision.name,
        "parameters": sum(
            w.numel() for name, w in weights if not name.endswith((lora.DOWN, lora.UP))
        ),
        "trained_parameters": sum(w.numel() for _, w in weights if w.requires_grad),
        "model_steps": steps,
        "dev": {key: value for key, value in dev.items() if key != "step"},
        "test": test,
    }
    if path := data.contrastive:
        directed = model.directed(model.source_lang, model.target_lang)
        translator = Translator(replace(directed, memories={}))
        work = partial(evaluate_contrastive, translator, path) if world.is_rank_zero else dict
        results["contrastive"] = world.gather(trainer.validator.run(work))[0]
    results["peak_memory_bytes"] = int(world.max([memory.peak_memory()[world.device.type]])[0])
    results["estimated_memory_bytes"] = trainer.estimated_bytes
    results |= {"command": job.command, "overrides": job.overrides, "code": code}
    results["hidden"] = resume.hidden_settings(trainer.config)
    results["checksums"] = file_checksums(trainer)
    results |= {
        "decoding": asdict(model.decoding),
        "average_last": trainer.config.trainer.average_last,
    }
    results["test_files"] = {name: storage.text_checksum(text) for name, text in texts.items()}
    tests = _by_direction(data.test) if data.test else {}
    results["test_document_starts"] = {
        str(key): own.document_starts.tolist() for key, own in tests.items() if own.has_documents
    }

    def write() -> None:
        for name, text in {files.RUN_CONFIG: as_yaml(trainer.config), **texts}.items():
            storage.write_text(trainer.run_dir / name, text)
        path = trainer.run_dir / files.RESULTS
        storage.write_json(path, results, files.FORMAT_VERSION, checked=True)

    if has_results:
        trainer.state.save_model(model, steps)
    world.on_rank_zero(write)
    return results


def file_checksums(trainer: Trainer) -> dict[str, str]:
    return {redact(name): value for name, value in trainer.data.checksums.items()}


def as_yaml(config: RunConfig) -> str:
    return yaml.safe_dump(redacted(asdict(config)), sort_keys=False, allow_unicode=True)


def standing_results(trainer: Trainer) -> dict[str, Any] | None:
    """The results in the folder, if this command would only make them again."""
    try:
        stored = storage.read_json(trainer.run_dir / files.RESULTS, files.FORMAT_VERSION)
        results = migrations.results(stored)
        written = results["test_files"]
        is_whole = storage.is_intact(stored) and all(
            storage.file_checksum(trainer.run_dir / name) == written[name] for name in written
        )
    except (storage.DamagedError, FileNotFoundError):
        return None
    used = dotted(results) | {"trainer.average_last": results.get("average_last")}
    wanted = dotted(asdict(trainer.config))
    is_same = all(used.get(key) == wanted[key] for key in wanted if role_of(key) is Role.SCORING)
    is_over = results.get("steps") == trainer.progress.step and trainer.limit_reached()
    return results if is_whole and is_same and is_over else None


def announce(results: dict[str, Any], trainer: Trainer) -> None:
    if test := results["test"]:
        for direction, scores in test.get("directions", {"": test}).items():
            title, parts = f"Test {direction}".strip(), scores.get("parts", {})
            _announce_scores(title + f", {len(parts)} sets pooled," * bool(parts), scores)
            for name, own in parts.items():
                _announce_scores(f"{title} {name}", own)
        if len(test.get("directions", ())) > 1:
            _announce_scores("Test, mean of the directions,", test)
    if contrastive := results.get("contrastive"):
        log.info("Contrastive accuracy %.1f%%", contrastive["accuracy"])
    config, command = trainer.config, ["python", "-m", "mtgraph", "translate", str(trainer.run_dir)]
    for target in outside_targets(config.model, config.graph):
        command += ["--trust", target]
    directions = config.dataset.directions
    for side, languages in zip(("source", "target"), zip(*directions, strict=True), strict=True):
        command += [f"--{side}-lang", languages[0]] * (len(set(languages)) > 1)
    log.info("Translate with: %s", shlex.join(command))


def _announce_scores(title: str, s: dict[str, Any]) -> None:
    log.info(f"{title} BLEU {s['bleu']:.2f}  chrF {s['chrf']:.2f}  {s['signature']}")


def _choose_model(trainer: Trainer) -> tuple[list[int], dict[str, Any]]:
    """Load the best of the last checkpoint, the best one and the average; its steps and scores."""
    world, progress, run_dir = trainer.world, trainer.progress, trainer.run_dir
    last, best = progress.latest_dev, progress.best_dev
    if not (last and progress.is_evaluated):
        with trainer.state.averaged():
            last = trainer.score_dev()
        assert last is not None
        trainer.metrics.dev_row(last, not best or selection_key(last) > selection_key(best))
    candidates = [([progress.step], last)]
    if best and best["step"] != progress.step:
        folder = checkpoints.folder_of(run_dir, best["step"])
        if world.on_rank_zero(lambda: checkpoints.is_whole(folder)):
            candidates.append(([best["step"]], best))
    steps = world.on_rank_zero(
        lambda: checkpoints.steps_to_average(run_dir, trainer.config.trainer)
    )
    is_half = any(weight.itemsize == 2 for weight in trainer.state.frozen.values())
    if len(steps) > 1 and is_half and trainer.config.finetune.lora_rank:
        log.info("No checkpoints are averaged, since half precision would round LoRA's updates.")
    elif len(steps) > 1:
        trainer.state.load_model(steps)
        average = trainer.score_dev()
        assert average is not None
        log.info("average of the last %d checkpoints  %s", len(steps), describe(average))
        candidates.append((steps, average))
    steps, scores = max(candidates, key=lambda candidate: selection_key(candidate[1]))
    if len(steps) == 1:  # The average is loaded already.
        trainer.state.load_model(steps)
    kind = "the average of steps" if len(steps) > 1 else "step"
    log.info("The model is %s %s.", kind, ", ".join(map(str, steps)))
    if steps == [0]:
        log.warning("Training did not improve on init_from. Try a lower optimizer.peak_rate.")
    return steps, scores


def _by_direction(test: Split) -> dict[Any, Split]:
    """A run of one direction has it under "", so that its files and scores name none."""
    return test.by_direction or {"": test}


def _test(trainer: Trainer, test: Split) -> tuple[dict[str, Any], dict[str, str]]:
    """The scores, and the text of each test file by its name."""
    log.info("Translating %d test sentences.", len(test))
    scores, texts, samples = {}, {}, []
    for direction, split in _by_direction(test).items():
        validator = trainer.validator.directed(direction) if direction else trainer.validator
        scores[str(direction)], own = _test_direction(validator, split)
        for name, lines in own.items():
            texts[files.test_file(name, str(direction))] = "".join(f"{line}\n" for line in lines)
        shown = files.TEST_SOURCES, files.TEST_REFERENCES, files.TEST_HYPOTHESES
        triples = list(zip(*(own[name] for name in shown), strict=True))
        samples.append(triples[:: max(1, len(triples) // TRACKED_SAMPLES)])
    in_turn = list(filter(None, chain(*zip_longest(*samples))))[:TRACKED_SAMPLES]
    if trainer.metrics.tracker:
        trainer.metrics.tracker.show_samples(in_turn)
    for sample in in_turn[:PRINTED_SAMPLES]:
        log.info("\n  source     %s\n  reference  %s\n  output     %s", *sample)
    log.info("")
    return mean_scores(scores) if test.by_direction else scores[""], texts


def _test_direction(
    validator: Validator, test: Split
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    lines = validator.translate(test)

    def score() -> dict[str, Any]:
        each = validator.score_parts(test, lines) if len(test.parts) > 1 else {}
        parts = {redact(name): scores for name, scores in each.items()}
        return validator.score(test, lines) | ({"parts": parts} if parts else {})

    texts = {files.TEST_SOURCES: test.source_text(), files.TEST_HYPOTHESES: lines}
    for number, stream in enumerate(test.reference_texts(), 1):
        texts[files.TEST_REFERENCES + (str(number) if number > 1 else "")] = stream
    return validator.world.on_rank_zero(score), texts
