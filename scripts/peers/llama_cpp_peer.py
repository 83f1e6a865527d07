"""Runs a Llama of ours in llama.cpp's server, in 8 bits (Q8_0). Needs `pip install gguf`."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import torch

from mtgraph.model.stored import TranslationModel

NAMES = {
    "self_attention.norm": "attn_norm",
    "self_attention.output": "attn_output",
    "feed_forward.norm": "ffn_norm",
    "feed_forward.gate": "ffn_gate",
    "feed_forward.expand": "ffn_up",
    "feed_forward.output": "ffn_down",
}


def write_gguf(model: TranslationModel, tokenizer: dict, path: Path) -> None:
    """tokenizer: the content of a byte-level tokenizer.json."""
    config, weights, writer = (
        model.network.config,
        model.network.state_dict(),
        gguf.GGUFWriter(path, "llama"),
    )
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.decoder_layers)
    writer.add_feed_forward_length(config.ff_dim)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rotary_base)
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")  # It is given ids, so this does not matter.
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_eos_token_id(model.subwords.framing.end)

    def paired(rows: torch.Tensor) -> torch.Tensor:
        """llama.cpp rotates neighbours, where we rotate the two halves of a head."""
        return rows.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2).flatten(0, 2)

    tensors = {
        "token_embd": weights["target_embedding"],
        "output_norm": weights["decoder_norm.weight"],
    }
    tensors |= {"output": weights["output_embedding"]} if "output_embedding" in weights else {}
    sizes = [n * config.head_size for n in (config.heads, config.key_heads, config.key_heads)]
    for n in range(config.decoder_layers):
        q, k, v = weights[f"decoder_layers.{n}.self_attention.qkv.weight"].split(sizes)
        own = {
            theirs: weights[f"decoder_layers.{n}.{ours}.weight"] for ours, theirs in NAMES.items()
        }
        own |= {"attn_q": paired(q), "attn_k": paired(k), "attn_v": v}
        tensors |= {f"blk.{n}.{name}": tensor for name, tensor in own.items()}
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim == 2 else "F32"]
        array = gguf.quantize(tensor.float().contiguous().numpy(), kind)
        writer.add_tensor(f"{name}.weight", array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(program: Path, path: Path, threads: int) -> Iterator[Callable[[list[int], int], dict]]:
    """Yields a function from a prompt and a limit to the server's answer. It caches prompts."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        program,
        "-m",
        path,
        "-t",
        str(threads),
        "-c",
        "2048",
        "-np",
        "1",
        "--port",
        str(port),
    ]

    def complete(prompt: list[int], limit: int) -> dict:
        task = {"prompt": prompt, "n_predict": limit, "temperature": 0, "top_k": 1, "stop": ["\n"]}
        request = Request(f"http://127.0.0.1:{port}/completion", json.dumps(task).encode())
        with build_opener(ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    complete([1], 1)
                    break
                time.sleep(0.2)
            yield complete
        finally:
            server.terminate()
