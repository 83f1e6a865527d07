"""Check this installation, or with a run's overrides, the memory that it will need."""

import argparse
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from mtgraph.cli.flags import Parser, positive
from mtgraph.errors import UserError

REINSTALL = "Install mtgraph again in a fresh virtual environment."
COMPILER = (
    "On a GPU, the kernels need Triton, a C compiler and Python.h (Debian: gcc and python3-dev). "
    "trainer.attention=torch needs none, and is slower."
)
EXAMPLES = [
    "mtgraph doctor",
    "srun --gpus=1 mtgraph doctor    # on a node of the cluster",
    "mtgraph doctor dataset=wmt model=big cluster.gpus_per_node=8 --gpu-memory 40",
]
USUAL_GPU_GIB = 80


def main(arguments: list[str]) -> None:
    parser = Parser("doctor", __doc__, EXAMPLES)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="of the run. Its data is prepared")
    add("--config-dir", metavar="DIR", help="your own config files")
    add(
        "--gpu-memory",
        type=positive,
        metavar="GIB",
        help="of each GPU (default: this one's, or 80)",
    )
    flags = parser.parse_args(arguments)
    if flags.overrides or flags.config_dir or flags.gpu_memory:
        _plan_memory(flags)
        return
    checks: list[tuple[str, Callable[[], str], str]] = [
        ("versions", _versions, REINSTALL),
        ("devices", _devices, "To use the CPU on purpose, set CUDA_VISIBLE_DEVICES to nothing."),
        ("back ends", _back_ends, COMPILER),
        ("cache", _cache, "Set MTGRAPH_CACHE to a folder that you can write to."),
        ("SLURM", _slurm, "Ask the cluster's admins, or train without cluster=slurm."),
        ("wandb", _wandb, "Train with wandb.mode=disabled."),
    ]
    failed = []
    for name, check, remedy in checks:
        try:
            print(f"ok    {name:<10} {check()}", flush=True)
        except Exception as error:
            print(f"FAIL  {name:<10} {error}\n{'':<17}{remedy}", flush=True)
            failed.append(name)
    if failed:
        raise UserError(f"These checks failed: {', '.join(failed)}. Their remedies are above.")


def _plan_memory(flags: argparse.Namespace) -> None:
    import torch
    from tabulate import tabulate

    from mtgraph.cli.hydra.compose import composed_config, inherit
    from mtgraph.cli.hydra.overrides import split_arguments
    from mtgraph.training.footprint import GIB, GPU_SHARE, Footprint, Hardware, capacity_of
    from mtgraph.training.setup import dry_run

    given = ["--config-dir", flags.config_dir] * bool(flags.config_dir)
    given, overrides = split_arguments([*given, *flags.overrides])
    composed = composed_config(overrides, given)
    config = inherit(composed, composed.hydra, None)[0]
    gpus = torch.cuda.device_count() * torch.cuda.is_available()
    node = config.cluster.gpus_per_node or config.trainer.nproc or gpus or 1
    device = "cuda" if gpus or flags.gpu_memory or config.cluster.gpus_per_node else "cpu"
    if device == "cpu" or (gpus and not flags.gpu_memory):
        capacity = capacity_of(device, node)
    else:
        capacity = GPU_SHARE * GIB * (flags.gpu_memory or USUAL_GPU_GIB)
    autocasts = device == "cuda" and config.trainer.precision != "fp32"
    processes = node * config.cluster.nodes
    estimator = dry_run(config, Hardware(device, autocasts, capacity, processes, node))
    chosen, rows = estimator.choose(), []
    for size in sorted({1, node, processes, chosen}):
        parts = estimator.footprint(size)
        name = f"fsdp over {size}" if size > 1 else "none"
        rows.append([name, *(part / GIB for part in (*parts, sum(parts)))])
    print(f"GiB for each of {processes} × {device}, calculated for a training step:\n")
    print(tabulate(rows, ["sharding", *Footprint._fields, "total"], floatfmt=",.2f"), end="\n\n")
    fits, verdict = estimator.verdict(chosen)
    if not fits:
        raise UserError(verdict)
    print(verdict)


def _versions() -> str:
    from mtgraph.runs.provenance import versions

    return ", ".join(f"{name} {version}" for name, version in versions().items())


def _devices() -> str:
    import torch

    from mtgraph.distributed.devices import wastes_gpus, why_no_gpu

    if wastes_gpus():
        raise RuntimeError(f"There is a GPU here, but {why_no_gpu()}")
    count = torch.cuda.device_count() * torch.cuda.is_available()
    gpus = [torch.cuda.get_device_name(index) for index in range(count)]
    return f"{torch.get_num_threads()} CPU threads, {', '.join(gpus) or 'no GPU'}"


def _back_ends() -> str:
    """A small model's loss and gradients on each back end, against those of the reference."""
    import numpy as np
    import torch

    from mtgraph.attention import backends_used, dispatch
    from mtgraph.config.model import ModelConfig
    from mtgraph.data.windows import Window
    from mtgraph.graphs.dgl_import import HAS_DGL, REFERENCE
    from mtgraph.graphs.topology import BUILT_IN, Topology
    from mtgraph.kernels.torch_settings import float32_matmuls
    from mtgraph.model.batch import make_batch
    from mtgraph.model.transformer import Transformer

    topology = Topology({"_target_": BUILT_IN["bpt"]})
    batch = make_batch([Window([np.arange(4, n)], [np.arange(6, n)]) for n in (9, 30)], topology)

    @float32_matmuls()  # NVIDIA's containers switch TF32 on, which would exceed the tolerance.
    def gradients(backend: str, device: torch.device) -> torch.Tensor:
        torch.manual_seed(0)
        network = Transformer(ModelConfig(2, 2, 64, 64, 4), topology, 30, 30, backend)
        network.to(device).eval()(batch.to(device)).sum().backward()
        return torch.cat(
            [w.grad.cpu().flatten() for w in network.parameters() if w.grad is not None]
        )

    cases = [(backend, "cpu") for backend in ("numba", "torch", "sdpa") if backend != REFERENCE]
    cases += [(name, "cuda") for name in ("auto", "triton", "torch") if torch.cuda.is_available()]
    reference = "DGL" if HAS_DGL else "plain torch (DGL is not installed, and not needed)"
    expected = gradients(REFERENCE, torch.device("cpu"))
    ran = []
    for wish, device in cases:
        with backends_used() as used:
            error = (gradients(wish, torch.device(device)) - expected).norm() / expected.norm()
        others = " and ".join(sorted(used - {wish}))
        if dispatch.failures or wish not in {*used, "auto"}:
            reasons = "".join(f" {name} failed: {why}" for name, why in dispatch.failures.items())
            raise RuntimeError(f"{wish} on {device} fell back to {others}.{reasons}")
        if not error < 1e-3:
            raise RuntimeError(f"{wish} on {device} differs from {REFERENCE} by {error:.2g}.")
        ran.append(f"{wish} on {device}" + f" (with {others})" * bool(others))
    return f"{', '.join(ran)} match {reference}"


def _cache() -> str:
    from mtgraph.cli.hydra.compose import compose

    folder = Path(compose([]).cache_dir)
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return f"{folder}, {shutil.disk_usage(folder).free / 2**30:.0f} GiB free"


def _slurm() -> str:
    if not (shutil.which("sbatch") and shutil.which("sinfo")):
        return "not installed, and needed only for cluster=slurm"
    answer = subprocess.run(["sinfo", "-h", "-o", "%P"], capture_output=True, text=True, timeout=20)
    if answer.returncode:
        reason = answer.stderr.strip().rpartition("\n")[2]
        return f"installed, but cluster=slurm will not work until `sinfo` does ({reason})"
    return f"partitions {', '.join(answer.stdout.split())}"


def _wandb() -> str:
    from mtgraph.runs.tracking import choose_mode

    mode = choose_mode("auto")
    return f"runs are {mode}" + ("; `wandb login` puts them online" if mode == "offline" else "")
