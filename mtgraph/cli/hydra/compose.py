"""From overrides to a validated RunConfig, through Hydra."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import AnyNode, DictConfig, Node, OmegaConf, StringNode
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException
from omegaconf.resolvers import oc

from mtgraph import redaction
from mtgraph.cli.hydra import CONF
from mtgraph.cli.hydra import inherit as defaults
from mtgraph.cli.hydra.overrides import (
    CONCEALED,
    flag_value,
    key_of,
    offer_unions,
    quote,
    schema_keys,
    with_run_config,
)
from mtgraph.cli.hydra.repeat import REPEATED
from mtgraph.config.dataset import language_code
from mtgraph.config.run import HUB_PREFIX, OWN_PARTS, RunConfig, dotted
from mtgraph.config.training import OptimizerConfig
from mtgraph.errors import UserError, suggest
from mtgraph.runs.checkpoints import newest_record
from mtgraph.storage import absolute

log = logging.getLogger(__name__)
MAX_JOBS = 10_000
CACHE_VARIABLES = ("MTGRAPH_CACHE", "XDG_CACHE_HOME")  # Our own default, which is no secret.


def _from_environment(name: str, *default: Any, _node_: Node) -> str | None:
    """OmegaConf's oc.env. It also hides a value that becomes free text of the config."""
    key = re.sub(r"\[\d+\]", "", _node_._get_full_key(None))
    is_text = isinstance(_node_, StringNode | AnyNode) and not redaction.PUBLIC_KEY.fullmatch(key)
    if is_text and name not in CACHE_VARIABLES and not name.startswith(CONCEALED):
        redaction.hide(name)
    return oc.env(name, *default)


OmegaConf.register_new_resolver("oc.env", _from_environment, replace=True)
_schema = OmegaConf.structured(RunConfig)
for _key in OWN_PARTS:  # Hydra can add a key only to a mapping.
    OmegaConf.update(_schema, _key, {}, merge=False)
ConfigStore.instance().store("schema", _schema)
offer_unions("bpt+dependency,bpt+repeats")  # For --help and experiments. Others come when typed.


def compose(overrides: list[str], flags: list[str] | None = None) -> RunConfig:
    """The config of one job, but for what init_from brings.

    `flags` may hold Hydra's --config-dir and --config-name.
    """
    return validate(composed_config(overrides, flags or []))


def composed_config(overrides: list[str], flags: list[str]) -> DictConfig:
    """As Hydra composes it, with Hydra's own settings under `hydra`."""
    flags = with_run_config(flags, overrides)
    if folder := flag_value(flags, "--config-dir", "-cd"):
        search_path = quote(f"file://{Path(folder).absolute()}")
        overrides = [*overrides, f"hydra.searchpath=[{search_path}]"]
    name = flag_value(flags, "--config-name", "-cn") or "config"
    with short_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        composed = hydra.compose(name, overrides, return_hydra_config=True)
    if folder:
        chosen = [f"{group}/{choice}" for group, choice in composed.hydra.runtime.choices.items()]
        for file in (f"{stem.removesuffix('.yaml')}.yaml" for stem in (name, *chosen)):
            _warn_if_hidden(Path(folder, file).absolute(), CONF / file)
    return composed


@cache  # Once, however often a job is composed.
def _warn_if_hidden(theirs: Path, ours: Path) -> None:
    """Hydra takes the first file of a name, and looks among ours first."""
    if theirs.is_file() and ours.is_file() and theirs.read_bytes() != ours.read_bytes():
        log.warning(f"{theirs} is NOT read, as mtgraph has its own {ours.name}. Rename yours.")


def validate(composed: DictConfig, hydra_config: Any = None) -> RunConfig:
    """`hydra_config` is needed where `composed` no longer holds it, as in a running job."""
    typed = _typed_keys(hydra_config or composed.get("hydra"))
    config = _as_config(_settings(composed), typed)
    if (rate := config.optimizer.peak_rate) and "optimizer.factor" in typed:
        raise UserError(
            f"optimizer.factor has no effect beside optimizer.peak_rate={rate}. Set that instead, "
            "or use optimizer=noam."
        )
    for key, own in zip(
        ("source_lang", "target_lang"), zip(*config.dataset.directions, strict=True), strict=True
    ):
        if f"dataset.{key}" in typed and {*own} != {language_code(composed.dataset[key])}:
            raise UserError(f"dataset.{key} has no effect beside dataset.pairs. Leave out one.")
    return config


def inherit(
    composed: DictConfig, hydra_config: Any, run_dir: Path | None, is_quiet: bool = False
) -> tuple[RunConfig, dict[str, Any]]:
    """The config with the defaults that init_from brings, and those defaults.

    A run that has begun keeps the ones that it began with, and no longer needs init_from's files.
    """
    config = validate(composed, hydra_config)
    if not config.init_from:
        return config, {}
    settings, start = _settings(composed), None
    explicit = defaults.explicit_keys(hydra_config, CONF)
    if hydra_config.job.config_name == REPEATED:
        explicit |= dotted(settings).keys()
    if settings["model"]["spans"] == "auto":  # Typed or not, it leaves the choice open.
        explicit.discard("model.spans")
    record = newest_record(run_dir) if run_dir else None
    inherited = record and record["inherited"]
    if inherited is None:
        start = defaults.describe_start(config.init_from)
        inherited = defaults.inherited_defaults(start, config, explicit)
    defaults.apply_defaults(settings, inherited, explicit)
    config = _as_config(settings, _typed_keys(hydra_config))
    if start:
        defaults.check_shape(start, config)
        if not is_quiet:
            defaults.note_other_graph(start, config, explicit)
    return config, inherited


def with_values(config: RunConfig, values: dict[str, Any]) -> RunConfig:
    """A copy with these values, by dotted key."""
    settings = asdict(config)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (settings[section] if section else settings)[name] = value
    return _as_config(settings, set()) if values else config


def _settings(composed: DictConfig) -> dict[str, Any]:
    with short_errors():
        own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        return cast(dict, OmegaConf.to_container(own, resolve=True, throw_on_missing=True))


def _typed_keys(hydra_config: Any) -> set[str]:
    return set(map(key_of, hydra_config.overrides.task)) if hydra_config else set()


def _as_config(settings: dict[str, Any], typed_keys: set[str]) -> RunConfig:
    optimizer = settings.get("optimizer", {})
    if "_target_" in optimizer or optimizer.get("custom"):
        # A user's optimizer gets the keys that the schema lacks, and those of Adam if typed.
        own = [key for key in optimizer if not hasattr(OptimizerConfig, key)]
        own += [key for key in ("beta1", "beta2", "epsilon") if f"optimizer.{key}" in typed_keys]
        optimizer["custom"] = (optimizer.get("custom") or {}) | {k: optimizer.pop(k) for k in own}
    with short_errors():
        # Merged into the schema again, since a YAML file of the user's may have gone around it.
        typed = OmegaConf.merge(OmegaConf.structured(RunConfig), settings)
        for key in OWN_PARTS:
            if not OmegaConf.select(typed, key):
                OmegaConf.update(typed, key, None)
        config = cast(RunConfig, OmegaConf.to_object(typed))
    config.cache_dir = absolute(config.cache_dir)
    config.dataset.path = config.dataset.path and absolute(config.dataset.path)
    config.dataset.vocab_from = config.dataset.vocab_from and absolute(config.dataset.vocab_from)
    if start := config.init_from:
        name = start.removeprefix(HUB_PREFIX)
        if name == start or Path(name).expanduser().is_dir():
            config.init_from = start.removesuffix(name) + absolute(name)
    return config


def expand(overrides: list[str]) -> list[list[str]]:
    """Each job's overrides. A range that a search will draw from is left out."""
    choices = []
    with short_errors():
        for override in OverridesParser.create().parse_overrides(overrides):
            if not override.is_sweep_override():
                choices.append([str(override.input_line)])
            elif override.is_discrete_sweep() and override.value_type.name != "GLOB_CHOICE_SWEEP":  # type: ignore[union-attr]
                key = override.get_key_element()
                values = islice(override.sweep_string_iterator(), MAX_JOBS + 1)
                choices.append([f"{key}={value}" for value in values])
    if math.prod(map(len, choices)) > MAX_JOBS:
        raise UserError(f"This sweep has more than {MAX_JOBS:,} jobs. Split it, or use a search.")
    return [list(job) for job in product(*choices)]


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's complaints into a message about the key."""
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        if (group, choice) == ("hydra/sweeper", "optuna"):
            raise UserError('A search needs Optuna. Run pip install ".[search]".') from None
        if not error.options:
            raise UserError(str(error).partition("\n")[0]) from None
        raise UserError(f"There is no {group}={choice}. {suggest(choice, error.options)}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        is_wrapper = isinstance(error, HydraException) and hasattr(error.__context__, "full_key")
        cause = error.__context__ if is_wrapper and error.__context__ else error
        raise UserError(_describe(cause)) from None


def _describe(error: BaseException) -> str:
    key = getattr(error, "full_key", None)
    if isinstance(error, MissingMandatoryValue):
        return f"{key} needs a value. Add {key}=VALUE."
    if key and isinstance(error, ConfigKeyError):
        return f"{key} is not a config key. {suggest(key, schema_keys())}"
    if key:
        return f"{key}: {str(error).splitlines()[0].rstrip('.')}."
    return re.sub(r"\s+", " ", str(error))
