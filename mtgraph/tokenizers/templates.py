"""The text around a sentence in a decoder-only model's prompt: a user's, or the model's chat."""

import json
import re
from collections.abc import Mapping
from string import Formatter
from typing import Any, NamedTuple, NoReturn

from mtgraph.errors import UserError

# A stored model without a prompt of its own reads one of these two, so they must not change.
INSTRUCTION = "Translate this from {source_lang} to {target_lang}:\n{source}"
PLAIN = (
    "Translate this from {source_lang} to {target_lang}:\n{source_lang}: {source}\n{target_lang}:"
)
EXAMPLE = r"'{source_lang}: {source}\n{target_lang}:'"
FIELDS = ("source", "source_lang", "target_lang")
MAX_PROMPT = 100_000
# They stand for the sentences while a template is rendered.
SOURCE, TARGET = "\ue000source\ue000", "\ue000target\ue000"


class Template(NamedTuple):
    """A document reads: first, source, cue, space, target, later, source, cue, space, target, ...

    is_chat: then `first` spells its own start token.
    """

    first: str
    cue: str
    space: str
    later: str
    is_chat: bool = False


def check_prompt(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT:
        raise UserError(f"The prompt has {len(prompt):,} characters. The limit is {MAX_PROMPT:,}.")
    try:
        prompt.encode()
        fields = [part[1:] for part in Formatter().parse(prompt) if part[1] is not None]
    except UnicodeError:
        raise UserError("The prompt is not UTF-8. Set the terminal to that.") from None
    except ValueError:
        raise UserError("The prompt has a lone brace. Write it twice to keep it: {{.") from None
    for name, *rest in fields:
        if name not in FIELDS or any(rest):
            raise UserError(
                f"The prompt cannot fill its {{{name}{'...' * any(rest)}}}. Use {{source}}, "
                "{source_lang} and {target_lang}, and write any other brace twice."
            )
    if [name for name, *_ in fields].count("source") != 1:
        raise UserError(f"The prompt must have {{source}} once, as in {EXAMPLE}.")
    if prompt.rstrip(" ").endswith("{source}"):
        raise UserError(
            f"The prompt ends with {{source}}, so the model would just go on with it. End with "
            f"what asks for the translation, as in {EXAMPLE}."
        )


def plain_template(prompt: str, source_lang: str, target_lang: str) -> Template:
    """A shell passes on \\n as two characters, so those are a line break too."""
    check_prompt(prompt)
    before, cue = _filled(prompt.replace(r"\n", "\n"), source_lang, target_lang).split(SOURCE)
    # A space belongs to the word after it, and a model writes one after "English:".
    is_spaced = re.search(r"(\S +|[\w:=.,;!?→]|[-=]>)\Z", cue) or not cue.strip(" ")
    return Template(before, cue.rstrip(" "), " " * bool(is_spaced), "\n" + before)


def chat_template(
    chat: str, tokens: Mapping[str, str], source_lang: str, target_lang: str
) -> Template:
    """tokens: bos_token and the like, which a template may name."""
    question = {"role": "user", "content": _filled(INSTRUCTION, source_lang, target_lang)}
    answer = {"role": "assistant", "content": TARGET}
    try:
        first, cue = _render(chat, [question], tokens).split(SOURCE)
        _, answered, _ = _render(chat, [question, answer, question], tokens).split(SOURCE)
        before, later = answered.split(TARGET)
    except Exception as error:  # A template is a program, which may fail in any way.
        raise UserError(
            f"The model's chat template cannot hold an instruction ({str(error)[:200]}). Give a "
            f"prompt, as in --prompt {EXAMPLE}."
        ) from None
    return Template(first, cue.rstrip(" "), " " * before.endswith(" "), later.lstrip(" "), True)


def _filled(prompt: str, source_lang: str, target_lang: str) -> str:
    return prompt.format(source=SOURCE, source_lang=source_lang, target_lang=target_lang)


def _render(chat: str, messages: list[dict[str, str]], tokens: Mapping[str, str]) -> str:
    """As transformers does, but with no clock, so that a model reads the same on any day."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **settings)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    # transformers' own block only marks the answers. `with` prints its body as well.
    template = sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", chat))
    return template.render(
        messages=messages,
        add_generation_prompt=True,
        enable_thinking=False,
        tools=None,
        documents=None,
        raise_exception=refuse,
        **tokens,
    )
