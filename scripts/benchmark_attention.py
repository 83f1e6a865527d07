"""One attention call, forward and backward, against the length of the sequences.

The graph is the encoder's bpt with k = 4, with its span nodes and its relative term. Dense SDPA
has the same tokens and neither. The cases take turns, so each ratio compares neighbouring calls.
What the layers of a stack share (the graph, and a back end's index of it) is made beforehand.

On a GPU in half precision, dense SDPA is torch's FlashAttention, and the last lines hold bpt
against our targets for an H100. To rehearse on a CPU: --lengths 32 64 --tokens 64 --seconds 0

With `--graph routed` all is causal, and our time includes the choice of spans. FlexAttention cannot
choose, so it gets its best case: the first span and a window, of as many keys as `routed` reads.
A CPU has no backward pass for it, and so times only the forward passes.
"""

import argparse
import ctypes
import math
import platform
import re
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch
from measuring import matmul_flops, ratios, spread
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from mtgraph.attention import attend, backends_used, dispatch, planned
from mtgraph.graphs.batching import pack
from mtgraph.graphs.dgl_import import HAS_DGL
from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.graphs.routes import SPAN, Routes
from mtgraph.graphs.topology import Topology
from mtgraph.kernels.plans import ROWS
from mtgraph.memory import reuse_freed_memory

HEADS, SIZE = 8, 64
DEFAULTS = {
    "cpu": {"dtype": "float32", "tokens": 4096},
    "cuda": {"dtype": "bfloat16", "tokens": 32768},
}
TARGETS = {2048: 1, 8192: 4}  # From this length, bpt is to be this many times as fast on an H100.
GPU_CALLS = 5  # In a row, so that the host runs ahead of the GPU as it does in training.
DENSE, CUDNN = "dense SDPA", "dense cuDNN"
CAUSAL, FLEX = "causal SDPA", "window FlexAttention"
SENTENCE = 32  # Tokens. `routed` reads the own sentence in full.
GRAPHS = {  # The topology and the back end.
    "bpt": ("bpt", "auto"),
    "bpt, DGL": ("bpt", "dgl"),
    "bpt, plain torch": ("bpt", "torch"),
    "bpt, tiles": ("bpt", "tiles"),
    "bpt, triton": ("bpt", "triton"),
    "dense, relative": ("dense", "auto"),
    "dense, relative, sdpa": ("dense", "sdpa"),
}
Call = Callable[[], object]
Figures = dict[int, dict[str, float]]


def graph_edges(kind: str, length: int, tokens: int) -> tuple[Edges | Blocks, int, int]:
    """A batch's edges, its number of nodes and that of edge types."""
    topology = Topology({"_target_": f"mtgraph.graphs.{kind}"})
    graph = pack(topology, [[length]] * max(1, tokens // length), causal=False)
    return graph.edges, graph.nodes, topology.type_count


def sdpa_choice(case: str, device: torch.device, dtype: torch.dtype) -> SDPBackend:
    if case == CUDNN:
        return SDPBackend.CUDNN_ATTENTION
    has_flash = device.type == "cpu" or dtype != torch.float32
    return SDPBackend.FLASH_ATTENTION if has_flash else SDPBackend.EFFICIENT_ATTENTION


@cache
def compiled_flex() -> Callable:
    return torch.compile(flex_attention, dynamic=False)


def causal_call(
    case: str, length: int, tokens: int, device: torch.device, dtype: torch.dtype
) -> Call:
    routing, count = (
        Topology({"_target_": "mtgraph.graphs.routed"}).routing,
        max(1, tokens // length),
    )
    shape = (count * length, HEADS, SIZE) if case == "routed" else (count, HEADS, length, SIZE)
    grad, *inputs = torch.randn(4, *shape, device=device, dtype=dtype).unbind()
    is_cpu, window = device.type == "cpu", routing.near + routing.count * SPAN
    if case == "routed":
        sentences = [min(SENTENCE, length - start) for start in range(0, length, SENTENCE)]
        routes = Routes.of_windows(routing, [sentences] * count, causal=True).to(device)
        forward = partial(attend, edges=routes)
    elif case == CAUSAL:
        only = sdpa_kernel(sdpa_choice(case, device, dtype))
        forward = partial(only(scaled_dot_product_attention), is_causal=True)
    else:

        def reads(_batch: object, _head: object, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
            return (k <= q) & ((k < SPAN) | (q - k < window))

        mask = create_block_mask(reads, None, None, length, length, device)
        forward = partial(flex_attention if is_cpu else compiled_flex(), block_mask=mask)
    if is_cpu:
        return partial(torch.no_grad()(forward), *inputs)
    inputs = [x.detach().requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(forward(*inputs), inputs, grad)


def make_call(
    case: str, length: int, tokens: int, device: torch.device, dtype: torch.dtype
) -> Call:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    if case in (DENSE, CUDNN):
        grad, *inputs = (random(max(1, tokens // length), HEADS, length, SIZE) for _ in range(4))

        @sdpa_kernel(sdpa_choice(case, device, dtype))
        def dense() -> object:
            return torch.autograd.grad(scaled_dot_product_attention(*inputs), inputs, grad)

        return dense
    kind, backend = GRAPHS[case]
    edges, nodes, types = graph_edges(kind, length, tokens)
    if device.type == "cuda":
        edges = planned(edges).to(device)
    grad, q, k, v = (random(nodes, HEADS, SIZE) for _ in range(4))
    table = random(types, SIZE)
    return lambda: torch.autograd.grad(
        attend(q, k, v, edges, table, backend=backend), (q, k, v, table), grad
    )


def milliseconds(call: Call, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    count = GPU_CALLS if device.type == "cuda" else 1
    wait()
    started = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return 1000 * (time.perf_counter() - started) / count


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


def print_plans(lengths: list[int], tokens: int) -> None:
    """What share of the tiles' cells hold an edge, and what it costs the host to plan them."""
    print("\n| Length | Full by query | Full by key | ms to plan | ms to batch the graphs |")
    print("|" + " --- |" * 5)
    cpu = torch.device("cpu")
    for length in lengths:
        topology = Topology({"_target_": "mtgraph.graphs.bpt"})
        batch = partial(pack, topology, [[length]] * max(1, tokens // length), causal=False)
        edges = batch().edges
        plan = planned(edges).plan
        cells = [len(tiling.columns) * ROWS for tiling in (plan.by_query, plan.by_key)]
        shares = [f"{len(edges.sources) / count:.0%}" for count in cells]
        costs = [f"{milliseconds(call, cpu):.1f}" for call in (partial(planned, edges), batch)]
        print("|", " | ".join([str(length), *shares, *costs]), "|")


def print_speedups(times: Figures, ours: str, case: str, rival: str, has_targets: bool) -> None:
    print()
    for length, speedup in ((n, own[case] / own[ours]) for n, own in times.items()):
        line = f"At {length:,} tokens, {ours} is {speedup:.2f} times as fast as {rival}."
        target = max((times for start, times in TARGETS.items() if length >= start), default=0)
        if target and has_targets:
            verdict = "met" if speedup >= target else "missed"
            line += f" The target on an H100 is {target}: {verdict} here."
        print(line)


def default_cases(device: torch.device, dtype: torch.dtype) -> list[str]:
    if device.type == "cpu":
        return [DENSE, "bpt, DGL" if HAS_DGL else "bpt, plain torch"]
    has_cudnn = dtype != torch.float32 and torch.cuda.get_device_capability() >= (9, 0)
    return [DENSE, *[CUDNN] * has_cudnn, "bpt, triton", "dense, relative"]


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--graph", choices=["bpt", "routed"], default="bpt")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"],
                        help="float32, or bfloat16 on a GPU")  # fmt: skip
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 32, 128, 512, 2048, 8192])
    parser.add_argument("--tokens", type=int, help="in a batch: 4096, or 32768 on a GPU")
    parser.add_argument("--against", nargs="+", choices=[DENSE, CUDNN, *GRAPHS], metavar="CASE",
                        help="of: %(choices)s")  # fmt: skip
    parser.add_argument("--seconds", type=float, default=3, help="to spend on each length")
    parser.add_argument("--plans", action="store_true", help="only measure the GPU's tile plans")
    parser.add_argument("--plot", type=Path, help="such as docs/images/attention-speed.png")
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return flags


def main() -> None:
    flags = read_flags()
    if flags.plans:
        print_plans(flags.lengths, flags.tokens)
        return
    device, dtype = torch.device(flags.device), getattr(torch, flags.dtype)
    ours, make = flags.graph, causal_call if flags.graph == "routed" else make_call
    rivals = [CAUSAL, FLEX] if ours == "routed" else flags.against or default_cases(device, dtype)
    cases = [ours, *rivals]

    def calls(length: int, tokens: int = flags.tokens) -> dict[str, Call]:
        return {case: make(case, length, tokens, device, dtype) for case in cases}

    def backend_of(case: str, call: Call) -> str:
        if case == FLEX:
            return "flex"
        with backends_used() as names:
            call()
        return ", ".join(names) or sdpa_choice(case, device, dtype).name.lower()

    if device.type == "cuda":
        print(f"{torch.cuda.get_device_name()}, {flags.dtype}, {flags.tokens:,} tokens a batch")
    else:
        matmul_flops()
    for case, call in (
        calls(64, 64) if ours == "bpt" else calls(flags.lengths[0])
    ).items():  # Compiles.
        try:
            call()
        except RuntimeError as error:
            if case != CUDNN:
                raise
            print(f"{case} cannot run here: {error}")
            cases.remove(case)
    memory = {n: {c: peak_mib(f, device) for c, f in calls(n).items()} for n in flags.lengths}
    reuse_freed_memory()  # As in training.
    times: Figures = {}
    print(f"| Length | Case | Back end | ms | Times that of {ours} | Peak MiB |\n|" + " --- |" * 6)
    for length in flags.lengths:
        own = calls(length)
        taken = take_turns(own, device, flags.seconds)
        times[length] = {case: median(values) for case, values in taken.items()}
        for case, values in taken.items():
            ratio = "" if case == ours else ratios(values, taken[ours])
            names = length, case, backend_of(case, own[case])
            row = *names, spread(values), ratio, f"{memory[length][case]:.0f}"
            print("|", " | ".join(map(str, row)), "|", flush=True)
    for case in (case for case in cases if case in (DENSE, CAUSAL, FLEX)):
        is_flash = device.type == "cuda" and dtype != torch.float32 and case != FLEX
        rival = "FlashAttention" if is_flash else case
        print_speedups(times, ours, case, rival, has_targets=is_flash and ours == "bpt")
    if flags.plot:
        plot(times, memory, flags.tokens, flags.plot)
    if dispatch.failures:
        raise SystemExit(f"A kernel failed its trial, so another was timed: {dispatch.failures}")


if __name__ == "__main__":
    main()
