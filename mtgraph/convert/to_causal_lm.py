"""A decoder-only model in the format of transformers, as one of the family that it came from."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtgraph.convert.hub import CONFIG, GENERATION_CONFIG
from mtgraph.convert.to_ctranslate2 import NEVER
from mtgraph.convert.to_transformers import tokenizer_settings, write_json, write_weights
from mtgraph.convert.tokens import TOKEN_TABLES
from mtgraph.errors import require
from mtgraph.families import FAMILIES
from mtgraph.model.prompts import prompt_of
from mtgraph.model.stored import TranslationModel
from mtgraph.model.tensor_files import LazyTensors
from mtgraph.tokenizers.huggingface import unused_piece
from mtgraph.tokenizers.pretrained import JSON, SETTINGS, PretrainedVocabulary
from mtgraph.tokenizers.prompted import PromptedTokenizer

# They describe the tokenizer without the tokens that were added to it.
STALE_FILES = ("vocab.json", "merges.txt", "added_tokens.json")


def obstacles(model: TranslationModel) -> list[tuple[str, str]]:
    vocabulary = model.subwords.pretrained
    if not (vocabulary and vocabulary.is_prompted):
        return [("a decoder-only model without a prompt in words", "init_from=hf:NAME")]
    changes = " ".join(FAMILIES[vocabulary.family].export_changes(model.network.config, True))
    return [("this architecture", changes)] if changes else []


def write(model: TranslationModel, folder: Path) -> None:
    config, vocabulary = model.network.config, vocabulary_of(model)
    family, ours = FAMILIES[vocabulary.family], model.network.state_dict()
    layers: dict[str, Tensor] = {}
    for key, names in family.weight_names(config).items():
        weight = ours[key] - family.gain_offset if key.endswith("norm.weight") else ours[key]
        heads = config.heads, config.key_heads, config.key_heads
        parts = weight.split([n * config.head_size for n in heads]) if names[1:] else [weight]
        layers |= dict(zip(names, parts, strict=True))
    tables = {key: ours[key] for key in TOKEN_TABLES if key in ours}
    weights = family.their_weights(config, layers, tables)
    dtype = exact_dtype(list(weights.values()))
    narrowed = LazyTensors({name: partial(weight.to, dtype) for name, weight in weights.items()})
    write_weights(folder, narrowed.by_rows())

    for name, content in vocabulary.files.items():
        if not (vocabulary.added and name in STALE_FILES):
            (folder / name).write_bytes(content)
    if vocabulary.added:
        (folder / JSON).write_bytes(tokenizer_json(model))
    write_json(folder / SETTINGS, tokenizer_settings(model.subwords, vocabulary))
    theirs = {"model_type": family.name, "architectures": [family.architecture]}
    theirs |= family.their_config(config, [len(model.subwords.target)] * 2)
    theirs |= dict.fromkeys(["dtype", "torch_dtype"], str(dtype).removeprefix("torch."))
    ids = {"bos_token_id": vocabulary.start, "eos_token_id": vocabulary.end, "pad_token_id": None}
    write_json(folder / CONFIG, theirs | ids)
    write_json(folder / GENERATION_CONFIG, generation_config(model))


def usage(model: TranslationModel, steps: int | None = None) -> str:
    """A Python program that translates `line` with the export in `folder`, in at most `steps`."""
    return f"""\
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
{prompt_program(model, steps)}
inputs = torch.tensor([ids])
output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=limit)
text = tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
translation = text.partition("\\n")[0].strip()"""


def replay(
    model: TranslationModel, opened: dict[str, Any], lines: Sequence[str]
) -> Iterator[tuple[Tensor, str]]:
    """As `exporting._replay`. opened: the variables of the `usage` program."""
    tokenizer, network = opened["tokenizer"], opened["model"]
    for line, target in zip(lines, model.subwords.target.encode(lines), strict=True):
        prompt = opened["prompt_ids"](line)
        with torch.no_grad():
            logits = network(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 :]
        logits[:, network.generation_config.suppress_tokens or []] = NEVER
        labels = torch.tensor([*target, model.subwords.framing.end])
        log_probs = logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
        yield log_probs, tokenizer.decode(target, skip_special_tokens=True)


def prompt_program(model: TranslationModel, steps: int | None, ids_of: str = "") -> str:
    """The lines that set `ids` and `limit`. ids_of: what gets the ids from `tokenizer.encode`."""
    subwords, decoding = model.subwords, model.decoding
    template = vocabulary_of(model).template(*subwords.languages)
    own = f"(len(ids) - {len(prompt_of([], True, subwords.framing))})"
    limit = f"int({decoding.max_length_ratio} * {own}) + {decoding.max_length_extra}"
    return f"""

def prompt_ids(line):
    prompt = {template.first!r} + line.strip() + {template.cue!r}
    return tokenizer.encode(prompt, add_special_tokens={not template.is_chat}){ids_of}


ids = prompt_ids(line)
limit = {steps or limit}"""


def generation_config(model: TranslationModel) -> dict[str, Any]:
    """A translation ends at any token that holds a line break, and is never empty."""
    vocabulary, framing, decoding = vocabulary_of(model), model.subwords.framing, model.decoding
    beams = {"num_beams": decoding.beam, "length_penalty": decoding.length_penalty}
    return (beams if decoding.beam > 1 else {}) | {
        "bos_token_id": vocabulary.start,
        "eos_token_id": list(dict.fromkeys([vocabulary.end, framing.end, *dict(framing.stops)])),
        "pad_token_id": vocabulary.end,
        "min_new_tokens": max(decoding.min_length, 1),
        "suppress_tokens": model.subwords.target.forbidden or None,
    }


def tokenizer_json(model: TranslationModel) -> bytes:
    """With the added tokens. The spare rows before those have names, which must not show."""
    tokenizer = model.subwords.source
    assert isinstance(tokenizer, PromptedTokenizer)
    content = tokenizer.framed_json(tokenizer.start, ()).decode()
    framed = require("tokenizers", "export").Tokenizer.from_str(content)
    spare = [piece for row, piece in enumerate(tokenizer.table) if piece == unused_piece(row)]
    framed.add_special_tokens([piece for piece in spare if framed.token_to_id(piece)])
    return framed.to_str().encode()


def vocabulary_of(model: TranslationModel) -> PretrainedVocabulary:
    assert model.subwords.pretrained
    return model.subwords.pretrained


def exact_dtype(weights: Sequence[Tensor]) -> torch.dtype:
    """The half precision that they came in, unless training has moved them."""
    for dtype in torch.bfloat16, torch.float16:
        if all(weight.to(dtype).float().equal(weight) for weight in weights):
            return dtype
    return torch.float32
