"""Times Sockeye on a task that a benchmark wrote as JSON. Runs in the peers' environment."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from sockeye import beam_search, inference, model, train, training


def run_training(task: dict, output: str, updates: int) -> None:
    shape, (source, target) = task["model"], task["train"]
    options = {
        "source": source,
        "target": target,
        "validation-source": task["dev"][0],
        "validation-target": task["dev"][1],
        "output": output,
        "num-layers": f"{shape['encoder_layers']}:{shape['decoder_layers']}",
        "transformer-model-size": shape["dim"],
        "num-embed": shape["dim"],
        "transformer-attention-heads": shape["heads"],
        "transformer-feed-forward-num-hidden": shape["ff_dim"],
        "transformer-dropout-prepost": shape["dropout"],
        "transformer-dropout-attention": shape["attention_dropout"],
        "transformer-dropout-act": shape["activation_dropout"],
        "batch-type": "word",
        "batch-size": task["batch_tokens"],
        "bucket-width": task.get("bucket_width", 8),
        "initial-learning-rate": 1e-6,
        "max-updates": updates,
        "decode-and-evaluate": 0,
    }
    words = [word for key, value in options.items() for word in (f"--{key}", str(value))]
    sys.argv = ["sockeye-train", "--use-cpu", "--shared-vocab", "--quiet", *words]
    train.main()


def time_training(task: dict, output: str) -> dict:
    """Real target tokens a second, after the warm-up steps and without validation."""
    step, log = training.EarlyStoppingTrainer._step, []

    def logged_step(trainer, batch):
        result = step(trainer, batch)
        log.append((time.perf_counter(), int((batch.labels["target_label"] != 0).sum())))
        return result

    training.EarlyStoppingTrainer._step = logged_step
    run_training(task, output, task["warm_up"] + task["steps"])
    seconds = log[-1][0] - log[task["warm_up"] - 1][0]
    return {"tokens_per_second": sum(tokens for _, tokens in log[task["warm_up"] :]) / seconds}


def time_decoding(task: dict, output: str) -> dict:
    """An untrained model never ends by itself, so each sentence runs to the length it is given."""
    run_training(task, output, 1)
    device = torch.device("cpu")
    models, source_vocabs, target_vocabs = model.load_models(device, [output], inference_only=True)
    models[0].eval()
    scorer = beam_search.CandidateScorer()
    translator = inference.Translator(
        device, "linear", scorer, 64, "all", models, source_vocabs, target_vocabs, task["beam"]
    )

    def translate(groups: list) -> int:
        tokens = 0
        for length, sentences in groups:
            translator._get_max_output_length = lambda _, steps=length + 1: steps
            inputs = [inference.make_input_from_plain_string(0, " ".join(s)) for s in sentences]
            with torch.inference_mode():
                outputs = translator.translate(inputs, fill_up_batches=False)
            tokens += sum(len(found.translation.split()) for found in outputs)
        return tokens

    translate(task["groups"][:3])
    started = time.perf_counter()
    tokens = translate(task["groups"])
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


if __name__ == "__main__":
    task = json.loads(Path(sys.argv[1]).read_text("utf-8"))
    torch.set_num_threads(task["threads"])
    with tempfile.TemporaryDirectory() as folder:
        measure = time_decoding if "groups" in task else time_training
        print(json.dumps(measure(task, f"{folder}/model")))
