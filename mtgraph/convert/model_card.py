"""The README.md of an export: its origin, its use, its recipe and its scores."""

import re
from pathlib import Path
from typing import Any

import yaml

from mtgraph import __version__
from mtgraph.config.run import HUB_PREFIX
from mtgraph.model.folder import RESULTS, RUN_CONFIG, read_config, read_description, read_results
from mtgraph.model.stored import TranslationModel
from mtgraph.redaction import redact

# These say where a run took place, and not what it was.
NOT_THE_RECIPE = ("cluster", "wandb", "run_dir", "cache_dir")
# Of a text that names a file, such as a path or an address, the card shows only the file's name.
FILE_NAME = re.compile(r"[/\\]([^/\\?#=@]+\.[A-Za-z]\w{0,7})$")
OMITTED = "..."
AS_THEY_ARE = ("_target_", "add_tokens")  # The model shows these anyway.
SCORES = ("bleu", "chrf", "signature", "chrf_signature", "sentences")


def model_card(model: TranslationModel, library: str, usage: str, source: Path | None) -> str:
    """Whatever a user wrote, such as a name or a path, stands only in YAML or in a code block."""
    languages = [model.source_lang, model.target_lang]
    header: dict[str, Any] = {"library_name": library, "pipeline_tag": "translation"}
    header["language"] = languages
    facts: dict[str, Any] = dict(zip(["source_lang", "target_lang"], languages, strict=True))
    facts["parameters"] = sum(weight.numel() for weight in model.network.parameters())
    if model.origin and model.origin.get("revision"):
        header["base_model"] = model.origin["name"]
        facts["started_from"] = model.origin
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# A translation model\n\nExported by mtgraph {__version__}.",
        _yaml_block(facts),
        "## Use",
        _block("python", f'folder, line = ".", "A sentence to translate."\n\n{usage}'),
    ]
    run = source and _run_of(source.resolve())
    # The run's scores are those of its model/, and not of each checkpoint.
    if run and source and source.name == "model" and (run / RESULTS).is_file():
        results = read_results(run)
        if scores := _scores(results, "-".join(languages), read_description(source)):
            parts += ["## Scores", "By sacreBLEU, with mtgraph's own search.", _yaml_block(scores)]
    if run:
        config = read_config(run)
        recipe = {key: _public(value) for key, value in config.items() if key not in NOT_THE_RECIPE}
        if (hub := f"{HUB_PREFIX}{header.get('base_model')}") == config.get("init_from"):
            recipe["init_from"] = hub
        parts += ["## Recipe", _yaml_block(recipe)]
    return "\n\n".join(parts) + "\n"


def _public(value: Any, is_own: bool = False) -> Any:
    """A setting as it may be published. is_own: it belongs to a user's own code.

    Early runs stored values from the environment unmarked. So any part of a path or an address may
    be a secret, and so may any text that is given to a user's code.
    """
    if isinstance(value, dict):
        is_own = is_own or not str(value.get("_target_") or "mtgraph.").startswith("mtgraph.")
        return {k: v if k in AS_THEY_ARE else _public(v, is_own) for k, v in value.items()}
    if isinstance(value, list):
        return [_public(item, is_own) for item in value]
    if not isinstance(value, str):
        return value
    if is_own:
        return OMITTED
    if not re.search(r"[/\\]", value):
        return redact(value)
    name = FILE_NAME.search(value.partition("?")[0].rpartition("://")[2])
    return f"{OMITTED}/{redact(name[1])}" if name else OMITTED


def _scores(results: dict[str, Any], direction: str, stored: dict[str, Any]) -> dict[str, Any]:
    """Those of the direction that is exported, if the run scored it."""
    scores, usual = {}, f"{stored['source_lang']}-{stored['target_lang']}"
    for split in filter(results.get, ("dev", "test")):
        if own := results[split].get("directions", {usual: results[split]}).get(direction):
            scores[split] = {key: value for key, value in own.items() if key in SCORES}
    return scores


def _run_of(folder: Path) -> Path | None:
    run = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    is_part = folder.name == "model" or folder.parent.name == "checkpoints"
    return run if is_part and (run / RUN_CONFIG).is_file() else None


def _yaml_block(content: dict[str, Any]) -> str:
    return _block("yaml", yaml.safe_dump(content, sort_keys=False, allow_unicode=True).rstrip())


def _block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
