"""One attention call, forward and backward, against the length of the sequences.

The graph is the encoder's bpt with k = 4, with its span nodes and its relative term. Dense SDPA
has the same tokens and neither. The cases take turns, so each ratio compares neighbouring calls.
What the layers of a stack share (the graph, and a back end's index of it) is made beforehand.
"""

import argparse
import ctypes
import math
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from measuring import matmul_flops, ratios, spread
from torch.nn.functional import scaled_dot_product_attention

from mtgraph.attention import attend
from mtgraph.graphs.batching import pack
from mtgraph.graphs.dgl_import import HAS_DGL
from mtgraph.graphs.topology import Topology
from mtgraph.memory import reuse_freed_memory

HEADS, SIZE, TOKENS = 8, 64, 4096
OURS, DENSE = "bpt", "dense SDPA"
GRAPHS = {  # The topology and the back end.
    OURS: ("bpt", "auto"),
    "bpt, DGL": ("bpt", "dgl"),
    "bpt, plain torch": ("bpt", "torch"),
    "dense, relative": ("dense", "auto"),
}
Call = Callable[[], object]
Figures = dict[int, dict[str, float]]


def make_call(
    case: str, length: int, tokens: int, device: torch.device, dtype: torch.dtype
) -> Call:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    sequences = max(1, tokens // length)
    if case == DENSE:
        grad, *inputs = (random(sequences, HEADS, length, SIZE) for _ in range(4))
        return lambda: torch.autograd.grad(scaled_dot_product_attention(*inputs), inputs, grad)
    kind, backend = GRAPHS[case]
    topology = Topology({"_target_": f"mtgraph.graphs.{kind}"})
    graph = pack(topology, [[length]] * sequences, causal=False).to(device)
    grad, q, k, v = (random(graph.nodes, HEADS, SIZE) for _ in range(4))
    table = random(topology.type_count, SIZE)
    return lambda: torch.autograd.grad(
        attend(q, k, v, graph.edges, table, backend=backend), (q, k, v, table), grad
    )


def milliseconds(call: Call, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    call()
    wait()
    return 1000 * (time.perf_counter() - started)


def peak_mib(call: Call, device: torch.device) -> float:
    """The most memory that a first call holds beyond its inputs. On a CPU this needs glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    if platform.libc_ver()[0] != "glibc":
        return math.nan
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_peak_kib()
    call()
    return (resident_peak_kib() - before) / 1024


def resident_peak_kib() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def take_turns(calls: dict[str, Call], device: torch.device, seconds: float) -> dict[str, list]:
    """After a round to warm up, three rounds or as many as fit."""
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < 4 or time.perf_counter() < deadline:
        rounds.append({case: milliseconds(call, device) for case, call in calls.items()})
    return {case: [times[case] for times in rounds[1:]] for case in calls}


def plot(times: Figures, memory: Figures, tokens: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, lengths = Figure(figsize=(9, 3.5), layout="constrained"), list(times)
    panels = (times, 1000, "Time, µs a token"), (memory, 1024, "Peak memory, KiB a token")
    for axes, (figures, unit, title) in zip(figure.subplots(1, 2), panels, strict=True):
        for case in figures[lengths[0]]:
            values = [figures[n][case] * unit / (max(1, tokens // n) * n) for n in lengths]
            axes.plot(lengths, values, marker="o", label=case)
        axes.set(title=title, xlabel="Tokens in a sequence", xscale="log")
        axes.set_xticks(lengths, map(str, lengths))
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.grid(alpha=0.3)
    figure.axes[0].set_yscale("log")
    figure.axes[0].legend(frameon=False)
    figure.axes[1].set_ylim(bottom=0)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 32, 128, 512, 2048, 8192])
    parser.add_argument("--tokens", type=int, default=TOKENS, help="in a batch")
    parser.add_argument("--against", nargs="+", choices=[DENSE, *GRAPHS], metavar="CASE",
                        help="of: %(choices)s")  # fmt: skip
    parser.add_argument("--seconds", type=float, default=3, help="to spend on each length")
    parser.add_argument("--plot", type=Path, help="such as docs/images/attention-speed.png")
    flags = parser.parse_args()
    device, dtype = torch.device(flags.device), getattr(torch, flags.dtype)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    reference = "bpt, DGL" if device.type == "cpu" and HAS_DGL else "bpt, plain torch"
    cases = [OURS, *(flags.against or [DENSE, reference])]

    def calls(length: int, tokens: int = flags.tokens) -> dict[str, Call]:
        return {case: make_call(case, length, tokens, device, dtype) for case in cases}

    if device.type == "cuda":
        print(torch.cuda.get_device_name())
    else:
        matmul_flops()
    for call in calls(64, 64).values():  # Compiles the kernels.
        call()
    memory = {n: {c: peak_mib(f, device) for c, f in calls(n).items()} for n in flags.lengths}
    reuse_freed_memory()  # As in training.
    times: Figures = {}
    print("| Length | Case | ms | Times that of bpt | Peak MiB |\n|" + " --- |" * 5)
    for length in flags.lengths:
        taken = take_turns(calls(length), device, flags.seconds)
        times[length] = {case: median(values) for case, values in taken.items()}
        for case, values in taken.items():
            ratio = "" if case == OURS else ratios(values, taken[OURS])
            row = length, case, spread(values, ".1f"), ratio, f"{memory[length][case]:.0f}"
            print("|", " | ".join(map(str, row)), "|", flush=True)
    if flags.plot:
        plot(times, memory, flags.tokens, flags.plot)


if __name__ == "__main__":
    main()
