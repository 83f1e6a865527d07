"""Times CTranslate2 on a task that a benchmark wrote as JSON. Runs in the peers' environment."""

import json
import sys
import time
from pathlib import Path

import ctranslate2


def time_decoding(task: dict) -> dict:
    """`workers` batches run side by side, and share the threads."""
    translator = ctranslate2.Translator(
        task["folder"],
        compute_type=task["type"],
        inter_threads=task["workers"],
        intra_threads=task["threads"] // task["workers"],
    )

    def translate(sentences: list) -> list:
        results = translator.translate_batch(
            sentences,
            beam_size=task["beam"],
            max_batch_size=task["batch"],
            max_decoding_length=2 * max(map(len, sentences)) + 10,
        )
        return [result.hypotheses[0] for result in results]

    sentences = task["sentences"]
    translate(sentences[:3])
    calls = [[sentence] for sentence in sentences] if task["batch"] == 1 else [sentences]
    started = time.perf_counter()
    pieces = [found for call in calls for found in translate(call)]
    return {"seconds": time.perf_counter() - started, "pieces": pieces}


if __name__ == "__main__":
    print(json.dumps(time_decoding(json.loads(Path(sys.argv[1]).read_text("utf-8")))))
