"""`--config-dir RUN`: a run folder's config.yaml in place of our defaults."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from mtgraph.cli.hydra import CONF, GROUPS
from mtgraph.errors import UserError
from mtgraph.model.folder import read_config
from mtgraph.storage import absolute

REPEATED = "repeated_run"


def offer_run(folder: str, typed: list[str], is_sweep: bool) -> bool:
    """If `folder` is a run's, make its config Hydra's choice REPEATED. `typed` groups are new."""
    stored: dict[str, Any] = {}
    with suppress(UserError):
        stored = read_config(Path(folder))
    if "defaults" in stored or not {"run_dir", "seed", "graph"} <= stored.keys():
        return False
    stored["run_dir"] = "" if is_sweep else absolute(folder)
    # Hydra can add a key only to a mapping, which the schema has in place of None.
    for section in (stored, stored["model"], stored["optimizer"]):
        for key in ("loss", "schedule", "custom", "encoder_layer", "decoder_layer"):
            if not section.get(key):
                section.pop(key, None)
    ours = yaml.safe_load((CONF / "config.yaml").read_bytes())
    groups = [{group: None} for group in GROUPS if group != "cluster"]
    hydra = [entry for entry in ours["defaults"] if "hydra/" in str(entry)]
    cluster = {"cluster": stored["cluster"]["name"]}
    defaults = ["schema", *groups, cluster, "_self_", *hydra]
    # The stored sections come last, so those that a typed group replaces must go.
    own = {key: value for key, value in stored.items() if key not in {*typed} & {*GROUPS}}
    if "experiment" in typed:
        defaults = ["schema", cluster, "_self_", *groups, *hydra]
    ConfigStore.instance().store(REPEATED, ours | own | {"defaults": defaults})
    return True
