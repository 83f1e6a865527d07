"""A decoder-only model against its peers, German to English on Multi30k: decoding and fine-tuning.

    python scripts/benchmark_prompted.py --data multi30k --llama-server llama.cpp/bin/llama-server

Decoding is greedy, and counts the output tokens a second, with the prompts in the time. The peers
get our ids, and keep the shared prompt between calls. CTranslate2 first tries several batch sizes
and both ways to share the threads. Each fine-tuning runs in a process of its own.
"""

import argparse
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product
from os.path import commonprefix
from pathlib import Path

import torch
from measuring import matmul_flops, ratios, spread

import mtgraph
from mtgraph import memory
from mtgraph.data.formats.readers import read_side
from mtgraph.evaluation.metrics import score
from mtgraph.model.prompts import prompt_of
from mtgraph.translation.translator import Translator

# From lines to their translations.
Decoder = Callable[[list[str]], list[str]]


def command(arguments: list[str]) -> None:
    subprocess.run([sys.executable, "-m", "mtgraph", *arguments], check=True)


def prompts_of(translator: Translator, lines: list[str]) -> list[tuple[list[int], int]]:
    """Each line's prompt, and the most tokens that our search would write after it."""
    framing, settings = translator.model.subwords.framing, translator.model.decoding
    return [
        (
            prompt_of(ids, True, framing),
            int(settings.max_length_ratio * len(ids)) + settings.max_length_extra,
        )
        for ids in translator.source_ids(lines)
    ]


def ctranslate2(ours: Translator, folder: Path, kind: str, batch: int, workers: int) -> Decoder:
    from ctranslate2 import Generator

    threads = torch.get_num_threads() // workers
    generator = Generator(
        str(folder), compute_type=kind, inter_threads=workers, intra_threads=threads
    )
    framing, tokenizer = ours.model.subwords.framing, ours.model.subwords.target
    names = json.loads((folder / "vocabulary.json").read_bytes())
    shared = commonprefix([prompt for prompt, _ in prompts_of(ours, ["A", "b"])])  # noqa: RUF071

    def decode(lines: list[str]) -> list[str]:
        prompts = prompts_of(ours, lines)
        order, pending = sorted(range(len(lines)), key=lambda n: len(prompts[n][0])), {}
        for part in (order[start : start + batch] for start in range(0, len(order), batch)):
            results = generator.generate_batch(
                [[names[token] for token in prompts[n][0][len(shared) :]] for n in part],
                static_prompt=[names[token] for token in shared],
                max_length=max(prompts[n][1] for n in part),
                end_token=[framing.end, *dict(framing.stops)],
                include_prompt_in_result=False,
                asynchronous=True,
            )
            pending |= dict(zip(part, results, strict=True))
        return tokenizer.decode([pending[n].result().sequences_ids[0] for n in range(len(lines))])

    return decode


def rate(decode: Decoder, calls: list[list[str]], count: Callable) -> tuple[float, list[str]]:
    time.sleep(0.5)  # The threads of the last decoder may still be spinning.
    started = time.perf_counter()
    found = [text for lines in calls for text in decode(lines)]
    seconds = time.perf_counter() - started
    return sum(len(ids) + 1 for ids in count(found)) / seconds, found


def race(
    title: str,
    decoders: dict[str, Decoder],
    calls: list,
    references: list[str],
    count: Callable,
    rounds: int,
) -> None:
    """The first decoder is ours."""
    rates, outputs = {name: [] for name in decoders}, {}
    for decode in decoders.values():
        decode(calls[0][:2])
    for name, decode in [*decoders.items()] * rounds:
        speed, outputs[name] = rate(decode, calls, count)
        rates[name].append(speed)
    print(title)
    for name, own in rates.items():
        bleu = score(outputs[name], references[: len(outputs[name])], "en")["bleu"]
        times = ratios(rates["mtgraph"], own)
        print(
            f"  {name}: {spread(own, '.0f')} tokens/s, BLEU {bleu:.1f}; ours is {times} times that",
            flush=True,
        )


def compare_decoding(flags: argparse.Namespace, folder: Path) -> None:
    command(["export", str(folder / "model"), "--format", "ctranslate2", "-o", str(folder / "ct2")])
    sources, references = (
        read_side(flags.data / f"val.{x}.gz", x).lines[: flags.sentences] for x in ("de", "en")
    )
    ours = {
        kind: mtgraph.load(folder / "model", device="cpu", int8=kind == "int8")
        for kind in ("float32", "int8")
    }
    plain, count = ours["float32"], ours["float32"].model.subwords.target.encode
    tokens = sum(len(ids) + 1 for ids in count(references))
    losses = [-sum(one.score(sources, references)) / tokens for one in ours.values()]
    print(f"Loss in nats a token: {losses[0]:.4f} in fp32, {losses[1]:.4f} in 8 bits", flush=True)

    theirs = partial(ctranslate2, plain, folder / "ct2")
    for kind, translator in ours.items():
        tried = list(product(flags.their_batches, {1, torch.get_num_threads()}))
        best = max(tried, key=lambda way: rate(theirs(kind, *way), [sources], count)[0])
        decoders = {
            "mtgraph": translator.translate,
            f"CTranslate2 (batch, workers: {best})": theirs(kind, *best),
        }
        race(
            f"{len(sources)} sentences in {kind}",
            decoders,
            [sources],
            references,
            count,
            flags.rounds,
        )

    decoders = {"mtgraph": ours["int8"].translate, "CTranslate2": theirs("int8", 1, 1)}
    with ExitStack() as stack:
        if flags.llama_server:
            from peers.llama_cpp_peer import serving, write_gguf

            write_gguf(
                plain.model,
                json.loads((folder / "ct2/tokenizer.json").read_bytes()),
                folder / "q8.gguf",
            )
            complete = stack.enter_context(
                serving(flags.llama_server, folder / "q8.gguf", torch.get_num_threads())
            )
            decoders["llama.cpp"] = lambda lines: [
                complete(*p)["content"] for p in prompts_of(plain, lines)
            ]
        calls = [[line] for line in sources[: flags.singly]]
        race("One sentence at a time in 8 bits", decoders, calls, references, count, flags.rounds)


def our_training(flags: argparse.Namespace, folder: Path, precision: str) -> tuple[float, int]:
    """Target tokens a second after the first step, and the peak memory of the whole run."""
    run = folder / precision
    data = [f"dataset.path={folder}/corpus", "dataset.source_lang=de", "dataset.target_lang=en"]
    sizes = [f"trainer.batch_tokens={flags.batch_tokens}", f"trainer.max_steps={flags.steps + 1}"]
    places = [f"init_from={folder}/model", f"run_dir={run}", f"cache_dir={folder}/cache"]
    rest = [f"trainer.precision={precision}", "trainer.log_every=1", "wandb.mode=disabled"]
    mtgraph.train("dataset=custom", *data, *sizes, *places, *rest)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    steps = [row for row in rows if row["split"] == "train"][1:]
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in steps)
    return sum(step["tokens"] for step in steps) / seconds, memory.peak_memory()["cpu"]


def their_training(
    flags: argparse.Namespace, examples: list[dict], precision: str
) -> tuple[float, int]:
    """The same for transformers' Trainer, on batches of like lengths and as many target tokens."""
    import transformers
    from benchmark_pretrained import TimedTrainer

    memory.reuse_freed_memory()
    network = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    size = round(
        flags.batch_tokens * len(examples) / sum(e["labels"][::-1].index(-100) for e in examples)
    )
    examples = sorted(examples, key=lambda example: len(example["labels"]))
    # A first batch that is not timed, then batches spread evenly over all lengths.
    starts = [
        int((n + 0.5) / flags.steps * (len(examples) - size))
        for n in [flags.steps // 2, *range(flags.steps)]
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
            bf16=precision == "bf16",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForSeq2Seq(
            transformers.AutoTokenizer.from_pretrained(flags.model)
        )
        chosen = [example for start in starts for example in examples[start : start + size]]
        trainer = TimedTrainer(
            model=network, args=settings, train_dataset=chosen, data_collator=collator
        )
        trainer.train()
    speed = sum(trainer.tokens[1:]) / (time.perf_counter() - trainer.starts[1])
    return speed, memory.peak_memory()["cpu"]


def compare_training(flags: argparse.Namespace, folder: Path) -> None:
    sides = [read_side(flags.data / f"train.{x}.gz", x).lines for x in ("de", "en")]
    sources, targets = zip(
        *random.Random(0).sample(list(zip(*sides, strict=True)), 2002), strict=True
    )
    (folder / "corpus").mkdir()
    for lang, lines in ("de", sources), ("en", targets):
        for split, own in ("train", lines[2:]), ("dev", lines[:2]):
            (folder / "corpus" / f"{split}.{lang}").write_text("\n".join(own) + "\n", "utf-8")
    ours = mtgraph.load(folder / "model", device="cpu")
    subwords, examples = ours.model.subwords, []
    for (prompt, _), ids in zip(
        prompts_of(ours, list(sources)), subwords.target.encode(targets), strict=True
    ):
        answer = [*ids, subwords.framing.end]
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    del ours
    for precision in flags.precisions:
        results = []
        for train, given in (our_training, folder), (their_training, examples):
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
                results.append(process.submit(train, flags, given, precision).result())
        (speed, peak), (their_speed, their_peak) = results
        print(
            f"Fine-tuning in {precision}: {speed:.0f} target tokens/s against {their_speed:.0f}, "
            f"{speed / their_speed:.2f} times; "
            f"{peak / 2**30:.2f} GiB against {their_peak / 2**30:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="Multi30k's folder")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--only", choices=["decoding", "training"])
    add("--llama-server", type=Path, metavar="PROGRAM")
    add("--sentences", type=int, default=128)
    add("--singly", type=int, default=16)
    add("--their-batches", type=int, nargs="+", default=[16, 64], metavar="SENTENCES")
    add("--rounds", type=int, default=3)
    add("--steps", type=int, default=4)
    add("--batch-tokens", type=int, default=512)
    add("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    flags = parser.parse_args()
    memory.reuse_freed_memory()  # As our commands do.
    matmul_flops()
    with tempfile.TemporaryDirectory() as name:
        command(
            ["import", flags.model, "-o", f"{name}/model", "--source-lang=de", "--target-lang=en"]
        )
        if flags.only != "training":
            compare_decoding(flags, Path(name))
        if flags.only != "decoding":
            compare_training(flags, Path(name))


if __name__ == "__main__":
    main()
