"""What a run was made with. Each start adds a line, as a resume may be on other code or nodes."""

import json
import os
import platform
import subprocess
from datetime import datetime, timezone
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from mtgraph import __version__, storage
from mtgraph.model.folder import CODE, PROVENANCE
from mtgraph.user_code import UserCode

FORMAT_VERSION = 1
PACKAGES = ("dgl", "numba", "numpy", "hydra-core", "sacrebleu", "sentencepiece", "wandb")


def record(run_dir: Path, **facts: Any) -> None:
    entry = {
        "format_version": FORMAT_VERSION,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **facts,
        "versions": versions(),
        # A user's own graph and configs lie in the working folder.
        "git": {"mtgraph": _git_state(Path(__file__)), "working_folder": _git_state(Path.cwd())},
        "hardware": _hardware(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }
    path = run_dir / PROVENANCE
    earlier = path.read_text("utf-8") if path.exists() else ""
    storage.write_text(path, f"{earlier}{json.dumps(entry)}\n")


def copy_code(run_dir: Path, code: UserCode) -> None:
    if code.files and not (run_dir / CODE / code.checksum).exists():
        with storage.atomic_folder(run_dir / CODE / code.checksum) as folder:
            for name, content in code.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)


def versions() -> dict[str, str]:
    own = {"mtgraph": __version__, "python": platform.python_version()}
    own["torch"] = str(torch.__version__)  # Its metadata may leave out the build, such as +cu130.
    # DGL is absent on the Pythons for which it has no wheel.
    return own | {
        name: found.version for name in PACKAGES for found in islice(distributions(name=name), 1)
    }


def _git_state(path: Path) -> dict[str, Any] | None:
    """None unless git tracks `path`: an installed mtgraph may lie inside another's checkout."""
    git = ["git", "--no-optional-locks", "-C", str(path if path.is_dir() else path.parent)]
    if not output_of(*git, "ls-files", "--", str(path)):
        return None
    changed = output_of(*git, "diff", "--name-only", "HEAD").splitlines()
    return {"commit": output_of(*git, "rev-parse", "HEAD"), "changed_files": changed}


def _hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "host": platform.node(),
        "system": platform.platform(),
        "cpu": next(names, platform.machine()),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())],
        "cuda": torch.version.cuda,
    }


def output_of(*command: str) -> str:
    """Empty if the program is missing or hangs."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace").strip()
