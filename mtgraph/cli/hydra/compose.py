"""From overrides to a validated RunConfig, through Hydra."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from mtgraph.cli.hydra.overrides import key_of, quote, schema_keys
from mtgraph.config.run import RunConfig
from mtgraph.errors import UserError, suggest

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel carries the folder inside the package. A checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

ConfigStore.instance().store("schema", RunConfig)


def compose(overrides: list[str], flags: list[str] | None = None) -> RunConfig:
    """The config of one job. `flags` may hold Hydra's --config-dir and --config-name."""
    config = validate(_composed(overrides, flags or [], with_hydra=False))
    rate = config.optimizer.peak_rate
    if rate and "optimizer.factor" in map(key_of, overrides):
        raise UserError(
            f"optimizer.factor has no effect beside optimizer.peak_rate={rate}. Set that instead, "
            "or use optimizer=noam."
        )
    return config


def is_search(overrides: list[str], flags: list[str]) -> bool:
    """Whether a sweeper will make up further jobs."""
    choices = _composed(overrides, flags, with_hydra=True).hydra.runtime.choices
    return choices["hydra/sweeper"] != "basic"


def validate(composed: DictConfig) -> RunConfig:
    with short_errors():
        # Merged into the schema again, since a YAML file of the user's may have gone around it.
        typed = OmegaConf.merge(OmegaConf.structured(RunConfig), _resolved(composed))
        config = cast(RunConfig, OmegaConf.to_object(typed))
    config.cache_dir = absolute(config.cache_dir)
    config.init_from = config.init_from and absolute(config.init_from)
    config.dataset.path = config.dataset.path and absolute(config.dataset.path)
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
                choices.append([f"{key}={value}" for value in override.sweep_string_iterator()])
    return [list(job) for job in product(*choices)]


def absolute(path: str) -> str:
    return os.path.normpath(Path(path).expanduser().absolute())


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


def _composed(overrides: list[str], flags: list[str], with_hydra: bool) -> DictConfig:
    if folder := _flag_value(flags, "--config-dir", "-cd"):
        search_path = quote(f"file://{Path(folder).absolute()}")
        overrides = [*overrides, f"hydra.searchpath=[{search_path}]"]
    name = _flag_value(flags, "--config-name", "-cn") or "config"
    with short_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra.compose(name, overrides, return_hydra_config=with_hydra)


def _describe(error: BaseException) -> str:
    key = getattr(error, "full_key", None)
    if isinstance(error, MissingMandatoryValue):
        return f"{key} needs a value. Add {key}=VALUE."
    if key and isinstance(error, ConfigKeyError):
        return f"{key} is not a config key. {suggest(key, schema_keys())}"
    if key:
        return f"{key}: {str(error).splitlines()[0].rstrip('.')}."
    return re.sub(r"\s+", " ", str(error))


def _resolved(composed: DictConfig) -> dict:
    return cast(dict, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))


def _flag_value(flags: list[str], *names: str) -> str | None:
    words = [word for flag in flags for word in flag.split("=", 1)]
    return next((words[i + 1] for i, word in enumerate(words[:-1]) if word in names), None)
