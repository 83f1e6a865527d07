"""Times CTranslate2 on a task that a benchmark wrote as JSON. Runs in the peers' environment."""

import json
import sys
import tempfile
import time
from pathlib import Path

import ctranslate2
import numpy as np
from ctranslate2.specs import TransformerSpec


def write_random_model(shape: dict, pieces: list[str], folder: str) -> None:
    dim, hidden, random = shape["dim"], shape["ff_dim"], np.random.default_rng(0)

    def fill(linears: list, *sizes: tuple[int, int]) -> None:
        for linear, size in zip(linears, sizes, strict=True):
            linear.weight = random.normal(0, size[1] ** -0.5, size).astype(np.float32)

    depths = shape["encoder_layers"], shape["decoder_layers"]
    spec = TransformerSpec.from_config(depths, shape["heads"])
    encoder, decoder = spec.encoder, spec.decoder
    tables = [encoder.embeddings[0], decoder.embeddings, decoder.projection]
    fill(tables, *[(len(pieces), dim)] * 3)
    norms = [encoder.layer_norm, decoder.layer_norm]
    for layer in [*encoder.layer, *decoder.layer]:
        fill(layer.self_attention.linear, (3 * dim, dim), (dim, dim))
        fill([layer.ffn.linear_0, layer.ffn.linear_1], (hidden, dim), (dim, hidden))
        norms += [layer.self_attention.layer_norm, layer.ffn.layer_norm]
    for layer in decoder.layer:
        fill(layer.attention.linear, (dim, dim), (2 * dim, dim), (dim, dim))
        norms.append(layer.attention.layer_norm)
    for norm in norms:
        norm.gamma, norm.beta = np.ones(dim, np.float32), np.zeros(dim, np.float32)
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.validate()
    spec.optimize()
    spec.save(folder)


def time_decoding(task: dict, folder: str) -> dict:
    """Each sentence runs to the length it is given, and one step more for its end."""
    write_random_model(task["model"], task["pieces"], folder)
    translator = ctranslate2.Translator(
        folder, compute_type="float32", intra_threads=task["threads"]
    )

    def translate(groups: list) -> int:
        tokens = 0
        for length, sentences in groups:
            results = translator.translate_batch(
                [[*sentence, "</s>"] for sentence in sentences],
                beam_size=task["beam"],
                max_batch_size=128,
                min_decoding_length=length + 1,
                max_decoding_length=length + 1,
            )
            tokens += sum(len(result.hypotheses[0]) - 1 for result in results)
        return tokens

    translate(task["groups"][:3])
    started = time.perf_counter()
    tokens = translate(task["groups"])
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(time_decoding(json.loads(Path(sys.argv[1]).read_text("utf-8")), folder)))
