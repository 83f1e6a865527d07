"""Losses on whole translations against TRL's trainers, German to English on Multi30k. Needs `trl`.

    python scripts/benchmark_trl.py --data multi30k
    python scripts/benchmark_trl.py --data multi30k --losses dpo cpo

Both sides train the same model with Adam, and every step has the same sentences. `mrt` times a step
of ours against one of GRPO, in turn, with all samples equally long; the first step is not counted.
`dpo` and `cpo` print each step's loss and gradient norm, and fail if the two sides differ.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sacrebleu
import torch
import transformers
import trl
from datasets import Dataset
from measuring import ratios, running_trainer, spread
from trl.experimental import cpo

from mtgraph.cli.hydra.compose import composed_config, inherit
from mtgraph.cli.hydra.overrides import split_arguments
from mtgraph.data.formats.readers import read_side
from mtgraph.model.prompts import prompt_of
from mtgraph.runs.progress import StepSums
from mtgraph.training.trainer import Trainer

RATE = 1e-5


@contextmanager
def our_trainer(flags: argparse.Namespace, rows: list[dict], loss: str) -> Iterator[Trainer]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("train", "dev"):
            Path(folder, f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        keys = f"""loss={loss} dataset=custom dataset.source_lang=de dataset.target_lang=en
            dataset.exclude_held_out=false trainer.batch_tokens=100000 trainer.ema=false
            trainer.precision={flags.precision} optimizer.epsilon=1e-8 optimizer.beta2=0.999
            decoding.max_length_ratio=0 decoding.max_length_extra={flags.length - 1}
            decoding.min_length={flags.length - 1}""".split()
        keys += [f"init_from=hf:{flags.model}", f"dataset.path={folder}", f"cache_dir={folder}/c"]
        keys += [f"loss.samples={flags.samples}", "loss.grpo=true"] * (loss == "mrt")
        composed = composed_config(split_arguments(keys)[1], [])
        with running_trainer(inherit(composed, composed.hydra, None)[0]) as trainer:
            trainer.loss.start(0, trainer.precision)
            yield trainer


def our_step(trainer: Trainer) -> tuple[float, float]:
    """Its loss and its gradient's norm."""
    trainer.progress.unlogged = sums = StepSums()
    trainer.step(next(trainer.loader.shards(0, 0)), RATE)
    trainer.sync_metrics()
    trainer.progress.count_step(ends_epoch=True)
    return sums.loss / sums.tokens, trainer.gradient_norm


def their_trainer(flags: argparse.Namespace, rows: list[dict], loss: str, ours: Trainer):
    """It gets our prompts, and is spared its default recomputation of activations."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    model.get_input_embeddings().padding_idx = None  # Or the end token's row gets less gradient.
    subwords = ours.data.subwords
    sources = subwords.source.encode([row["source"] for row in rows])
    prompts = [tokenizer.decode(prompt_of(ids, True, subwords.framing)) for ids in sources]
    data = Dataset.from_list(rows).add_column("prompt", prompts)
    settings = {"output_dir": ours.config.run_dir, "max_steps": flags.steps, "learning_rate": RATE}
    settings |= {"lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
    settings |= {"bf16": flags.precision == "bf16", "gradient_checkpointing": False}
    settings |= {"use_cpu": ours.world.device.type == "cpu", "disable_tqdm": True}
    settings["per_device_train_batch_size"] = len(rows) * (flags.samples if loss == "mrt" else 1)
    given = {"model": model, "train_dataset": data, "processing_class": tokenizer}
    if loss == "dpo":
        args = trl.DPOConfig(**settings, precompute_ref_log_probs=True)
        return trl.DPOTrainer(args=args, **given)
    if loss == "cpo":
        return cpo.CPOTrainer(args=cpo.CPOConfig(**settings, remove_unused_columns=False), **given)

    def bleu(completions: list[str], chosen: list[str], **_: object) -> list[float]:
        pairs = zip(completions, chosen, strict=True)
        return [sacrebleu.sentence_bleu(text, [reference]).score / 100 for text, reference in pairs]

    settings |= {"num_generations": flags.samples, "max_completion_length": flags.length}
    settings |= {"generation_kwargs": {"min_new_tokens": flags.length}, "top_k": 10}
    args = trl.GRPOConfig(**settings, loss_type="grpo", pad_to_multiple_of=None)
    return trl.GRPOTrainer(args=args, reward_funcs=bleu, **given)


class InTurn(transformers.TrainerCallback):
    """Takes a step of ours after each of theirs."""

    def __init__(self, trainer: Trainer, clock) -> None:
        self.trainer, self.clock = trainer, clock
        self.theirs, self.ours, self.figures = [], [], []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = self.clock()

    def on_step_end(self, *_: object, **__: object) -> None:
        ended = self.clock()
        self.figures.append(our_step(self.trainer))
        self.theirs.append(ended - self.began)
        self.ours.append(self.clock() - ended)


def compare(flags: argparse.Namespace, rows: list[dict], loss: str) -> bool:
    with our_trainer(flags, rows, loss) as ours:
        theirs = their_trainer(flags, rows, loss, ours)
        theirs.remove_callback(transformers.PrinterCallback)
        theirs.add_callback(turns := InTurn(ours, getattr(time, flags.clock)))
        theirs.train()
    logged = [row for row in theirs.state.log_history if "grad_norm" in row]
    if loss == "mrt":
        length = logged[-1]["completions/mean_length"]
        print(f"{len(rows)} sentences, {flags.samples} samples each, of {length:g} tokens")
        print(f"Seconds a step: ours {spread(turns.ours[1:])}, TRL's {spread(turns.theirs[1:])}")
        print(f"Ours is {ratios(turns.theirs[1:], turns.ours[1:])} times as fast")
        return True
    expected = [(row["loss"], row["grad_norm"]) for row in logged]
    for step, (own, other) in enumerate(zip(turns.figures, expected, strict=True), 1):
        print(f"{loss} step {step}: loss {own[0]:.6f} and TRL's {other[0]:.6f}, ", end="")
        print(f"gradient norm {own[1]:.5f} and {other[1]:.5f}")
    return torch.tensor(turns.figures).allclose(torch.tensor(expected), rtol=2e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder with val.de.gz and val.en.gz")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--losses", nargs="+", choices=("mrt", "dpo", "cpo"), default=["mrt"])
    add("--precision", choices=("fp32", "bf16"), default="fp32")
    add("--clock", choices=("perf_counter", "process_time"), default="perf_counter")
    for name, default in {"sentences": 4, "samples": 8, "length": 16, "steps": 3}.items():
        add(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    german, english = (read_side(flags.data / f"val.{n}.gz", n).lines for n in ("de", "en"))
    rows = [
        {"source": german[n], "chosen": english[n], "rejected": english[n + 1]}
        for n in range(flags.sentences)
    ]
    print(f"trl {trl.__version__}, {flags.precision}, {torch.get_num_threads()} threads")
    if differing := [loss for loss in flags.losses if not compare(flags, rows, loss)]:
        raise SystemExit(f"{' and '.join(differing)}: not equal to TRL's.")


if __name__ == "__main__":
    main()
