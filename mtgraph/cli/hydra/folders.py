"""Names a run's folder after its overrides, so that the same command finds it again."""

import hashlib
import re

from mtgraph.cli.hydra.overrides import key_of
from mtgraph.config.checks import Role
from mtgraph.config.run import role_of

MAX_NAME = 80


def default_folder(overrides: list[str], sweep: bool) -> str:
    """Such as outputs/dataset-wmt_model-big. A digest stands for what a name cannot hold."""
    settings = sorted(
        override.lstrip("+")
        for override in {key_of(override): override for override in overrides}.values()
        if _names_the_run(key_of(override)) or (sweep and "," in override)
    )
    exact = "_".join(settings).replace("=", "-") or "dataset-toy"
    name = re.sub(r"[^\w.-]+", "-", exact, flags=re.ASCII)
    if name != exact or len(name) > MAX_NAME:
        readable = "_".join(setting for setting in settings if "/" not in setting)
        name = re.sub(r"[^\w.-]+", "-", readable, flags=re.ASCII)[:MAX_NAME].strip("-")
        name = f"{name}_{hashlib.sha256(exact.encode()).hexdigest()[:8]}".lstrip("_")
    return f"{'multirun' if sweep else 'outputs'}/{name}"


def _names_the_run(key: str) -> bool:
    return not key.startswith("hydra") and role_of(key) in (Role.WEIGHTS, Role.NUMERICS)
