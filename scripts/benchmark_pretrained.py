"""Fine-tuning and decoding speed of a pretrained T5, English to German, against transformers.

    python scripts/benchmark_pretrained.py --train train.en train.de --test newstest2014.en

Both sides run in float32, on the same threads, one after the other. Our decoding is also timed
with --int8.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler

import mtgraph
from mtgraph import memory
from mtgraph.convert.importing import import_model
from mtgraph.data.formats.readers import read_side
from mtgraph.model.stored import save_model

PREFIX = "translate English to German: "
GROUP = 50  # transformers sorts this many batches' sentences by length at a time.


def our_training(flags: argparse.Namespace, sources: list[str], targets: list[str]) -> float:
    """Real target tokens a second, as a run reports them for each step after its first."""
    with tempfile.TemporaryDirectory() as folder:
        for split, count in ("train", len(sources)), ("dev", 2), ("test", 2):
            for lang, lines in ("en", sources), ("de", targets):
                Path(folder, f"{split}.{lang}").write_text("\n".join(lines[:count]) + "\n", "utf-8")
        mtgraph.train(
            "dataset=custom",
            f"dataset.path={folder}",
            "dataset.source_lang=en",
            "dataset.target_lang=de",
            f"init_from=hf:{flags.model}",
            f"run_dir={folder}/run",
            f"cache_dir={folder}/cache",
            f"trainer.batch_tokens={flags.batch_tokens}",
            f"trainer.max_steps={flags.steps + 1}",
            "trainer.log_every=1",
            "trainer.nproc=1",
            "trainer.precision=fp32",
            "wandb.mode=disabled",
        )
        rows = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
    steps = [row for row in rows if row["split"] == "train"][1:]
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in steps)
    return sum(step["tokens"] for step in steps) / seconds


class TimedTrainer(transformers.Trainer):
    """The Trainer of transformers, which notes when each step begins and its real target tokens."""

    def __init__(self, **arguments: object) -> None:
        super().__init__(**arguments)
        self.starts: list[float] = []
        self.tokens: list[int] = []

    def training_step(self, model: torch.nn.Module, inputs: dict, *rest: object) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        self.tokens.append(int((inputs["labels"] != -100).sum()))
        return super().training_step(model, inputs, *rest)


def their_training(flags: argparse.Namespace, sources: list[str], targets: list[str]) -> float:
    """The same for transformers, with batches of as many tokens on average, after a first step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(flags.model, dtype=torch.float32)
    inputs = tokenizer([PREFIX + line for line in sources])["input_ids"]
    labels = tokenizer(text_target=targets)["input_ids"]
    size = round(flags.batch_tokens * len(labels) / sum(map(len, labels)))
    # A group's batches run from its longest sentences to its shortest, so its first few would be
    # no fair sample. These are spread evenly over one group of the whole corpus.
    lengths, generator = list(map(len, inputs)), torch.Generator().manual_seed(0)
    order = list(LengthGroupedSampler(size, lengths=lengths, generator=generator))
    batches = [
        GROUP // 2,
        *(int((step + 0.5) * GROUP / flags.steps) for step in range(flags.steps)),
    ]
    examples = [
        {"input_ids": inputs[index], "labels": labels[index]}
        for batch in batches
        for index in order[batch * size : (batch + 1) * size]
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=size,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, network)
        trainer = TimedTrainer(
            model=network, args=settings, train_dataset=examples, data_collator=collator
        )
        trainer.train()
        return sum(trainer.tokens[1:]) / (time.perf_counter() - trainer.starts[1])


def our_decoding(
    flags: argparse.Namespace, lines: list[str], int8: bool
) -> tuple[float, list[str]]:
    """Seconds from text to text, after a first call, and the translations."""
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), import_model(flags.model, "en", "de"))
        translator = mtgraph.load(folder, device="cpu", int8=int8)
        translator.translate(lines[:1], beam=flags.beam)
        started = time.perf_counter()
        translations = translator.translate(lines, beam=flags.beam)
        return time.perf_counter() - started, translations


def their_decoding(flags: argparse.Namespace, lines: list[str]) -> tuple[float, list[str]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(flags.model, dtype=torch.float32)

    def translate(batch: list[str]) -> list[str]:
        inputs = tokenizer([PREFIX + line for line in batch], return_tensors="pt", padding=True)
        limit = 3 * inputs["input_ids"].shape[1]
        ids = network.generate(
            **inputs, num_beams=flags.beam, max_new_tokens=limit, early_stopping=flags.beam > 1
        )
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    translate(lines[:1])
    started, found = time.perf_counter(), {}
    ordered = sorted(lines, key=lambda line: len(tokenizer.tokenize(line)))
    for first in range(0, len(ordered), flags.their_batch):
        batch = ordered[first : first + flags.their_batch]
        found.update(zip(batch, translate(batch), strict=True))
    return time.perf_counter() - started, [found[line] for line in lines]


def compare_training(flags: argparse.Namespace) -> None:
    sources, targets = read_side(flags.train[0], "en").lines, read_side(flags.train[1], "de").lines
    theirs, ours = (train(flags, sources, targets) for train in (their_training, our_training))
    print(
        f"Fine-tuning, {flags.steps} steps of {flags.batch_tokens:,} target tokens: "
        f"{ours:,.0f} tokens/s against {theirs:,.0f}, {ours / theirs:.2f} times as fast"
    )


def compare_decoding(flags: argparse.Namespace) -> None:
    lines = [line for line in read_side(flags.test, "en").lines if line.strip()]
    lines = random.Random(0).sample(lines, min(len(lines), flags.sentences))
    theirs, expected = their_decoding(flags, lines)
    for name, int8 in ("float32", False), ("int8", True):
        ours, found = our_decoding(flags, lines, int8)
        same = sum(one == other for one, other in zip(found, expected, strict=True))
        print(
            f"Decoding in {name}, {len(lines)} sentences at beam {flags.beam}: {ours:.1f} s "
            f"against {theirs:.1f} s, {theirs / ours:.2f} times as fast; {same} are the same"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--train", type=Path, nargs=2, metavar=("ENGLISH", "GERMAN"))
    parser.add_argument("--test", type=Path, metavar="ENGLISH")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch-tokens", type=int, default=1024)
    parser.add_argument("--sentences", type=int, default=128)
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--their-batch", type=int, default=16, help="sentences in each generate")
    flags = parser.parse_args()
    if not (flags.train or flags.test):
        parser.error("give --train, --test or both")
    memory.reuse_freed_memory()  # As our commands do. It holds for the process, so for both sides.
    transformers.logging.set_verbosity_error()
    threads = torch.get_num_threads()
    print(f"{flags.model}, transformers {transformers.__version__}, {threads} threads")
    if flags.test:
        compare_decoding(flags)
    if flags.train:
        compare_training(flags)


if __name__ == "__main__":
    main()
