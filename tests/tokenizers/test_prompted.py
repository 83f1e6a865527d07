import io

import pytest
import sentencepiece

from mtgraph.errors import UserError
from mtgraph.model.prompts import prompt_of
from mtgraph.tokenizers.pretrained import PretrainedVocabulary
from mtgraph.tokenizers.prompted import PromptedTokenizer
from mtgraph.tokenizers.templates import INSTRUCTION, chat_template, plain_template

library = pytest.importorskip("tokenizers")

CHAT = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SPACED_CHAT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}"
)
PROMPTS = [
    "{source_lang}: {source}\n{target_lang}:",
    "From {source_lang}:\n\n{source}\n\nInto {target_lang}:\n",
    'Say "{source}" in {target_lang}: ',
    "<|turn|>{source}<|end|>",
]
PAIRS = [("Ein Hund rennt.", "A dog runs"), ('"Wer da?"', '"Who is it'), ("(12) Öl", "(12) Oil")]
QWEN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module", params=["gpt2", "qwen", "llama2", "mistral", "gemma"])
def oracle(request):
    """A small tokenizer that cuts text as that family's does."""
    kind, steps, normal = request.param, library.pre_tokenizers, library.normalizers
    tokenizer = library.Tokenizer(library.models.BPE())
    alphabet = [*map(chr, range(32, 127)), "\n", "▁", *"Öя中。“”"]
    if kind in ("gpt2", "qwen"):
        split = [steps.Split(library.Regex(QWEN), "isolated")] * (kind == "qwen")
        to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")
        tokenizer.pre_tokenizer = steps.Sequence([*split, to_bytes])
        tokenizer.decoder, alphabet = library.decoders.ByteLevel(), steps.ByteLevel.alphabet()
    else:
        words = library.Regex(r"▁?\p{L}+|▁?[^\p{L}\n▁]+|\n")
        tokenizer.pre_tokenizer = steps.Sequence(
            [steps.Metaspace(), steps.Split(words, "isolated")]
        )
        tokenizer.decoder = library.decoders.Metaspace()
    text = [p.format(source=s, source_lang="German", target_lang="English") + f" {t}.\n"
            for p in PROMPTS for s, t in PAIRS]  # fmt: skip
    trainer = library.trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "<|turn|>", "<|end|>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator(text, trainer)
    if kind == "mistral":
        tokenizer.pre_tokenizer = steps.Metaspace(prepend_scheme="first", split=False)
    elif kind in ("llama2", "gemma"):
        start = [normal.Prepend("▁")] * (kind == "llama2")
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normal.Sequence([*start, normal.Replace(" ", "▁")])
    if kind not in ("gpt2", "qwen"):
        tokenizer.post_processor = library.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    return tokenizer


def framed(oracle, template):
    whole = PromptedTokenizer(oracle.to_str().encode(), oracle.get_vocab_size(), (), ())
    source, target = whole.sides(template)
    return source, target, source.framing(template, 2, ())


def document_ids(oracle, template, pairs=PAIRS):
    source, target, framing = framed(oracle, template)
    ids = []
    for line, translation in pairs:
        ids += prompt_of(source.encode([line])[0], not ids, framing)
        ids += target.encode([translation])[0]
    return ids


@pytest.mark.parametrize("prompt", PROMPTS)
def test_pair_after_pair_has_the_ids_of_the_whole_text(oracle, prompt):
    space = " " * prompt.endswith(":")
    text = "\n".join(
        prompt.format(source=s, source_lang="German", target_lang="English") + space + t
        for s, t in PAIRS
    )
    template = plain_template(prompt, "German", "English")
    assert document_ids(oracle, template) == oracle.encode(text).ids


@pytest.mark.parametrize("chat", [CHAT, SPACED_CHAT])
def test_a_chat_has_the_ids_of_the_whole_text(oracle, chat):
    import jinja2

    messages = []
    for line, translation in PAIRS:
        asked = INSTRUCTION.format(source=line, source_lang="German", target_lang="English")
        messages += [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": translation},
        ]
    text = jinja2.Template(chat, trim_blocks=True).render(messages=messages, bos_token="<s>")
    expected = oracle.encode(text.rpartition("<|end|>")[0], add_special_tokens=False).ids
    template = chat_template(chat, {"bos_token": "<s>"}, "German", "English")
    assert document_ids(oracle, template) == expected
    assert framed(oracle, template)[2].end == oracle.token_to_id("<|end|>")


@pytest.mark.parametrize("prompt", PROMPTS)
def test_text_stays_text(oracle, prompt):
    line = "Ein <|end|> Hund <s><|turn|> {source} rennt."
    for side in framed(oracle, plain_template(prompt, "German", "English"))[:2]:
        ids, nothing = side.encode([line, " "])
        assert min(ids) > 2 and nothing == [] and side.decode([ids]) == [line]
        spans = side.offsets(line, ids)
        for (first, stop), token in zip(spans, ids, strict=True):
            assert side.decode([[token]])[0].strip('"') in line[first:stop]


def test_every_line_break_ends_a_translation_and_keeps_its_text(oracle):
    _, target, framing = framed(oracle, chat_template(CHAT, {}, "German", "English"))
    texts = {row: oracle.decode([row]) for row in range(oracle.get_vocab_size())}
    breaks = {row: text for row, text in texts.items() if "\n" in text or "\r" in text}
    assert dict(framing.stops).keys() == breaks.keys()
    for row, kept in framing.stops:
        assert target.decode([kept]) == [breaks[row].splitlines()[0].strip()]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Translate:", "must have {source} once"),
        ("{source} {source} =", "must have {source} once"),
        ("{source} {target} =", "cannot fill its {target}"),
        ("{source.__class__} =", "cannot fill"),
        ("{source!r} =", "cannot fill"),
        ("{source} } =", "lone brace"),
        ("Translate: {source}", "ends with {source}"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, message):
    with pytest.raises(UserError, match=message):
        plain_template(prompt, "German", "English")


@pytest.mark.parametrize(
    "chat", ["{{ messages.append(1) }}", "{{ strftime_now('%d') }}", "{% if %}", "Hello"]
)
def test_a_chat_template_that_fails_asks_for_a_prompt(chat):
    with pytest.raises(UserError, match="--prompt"):
        chat_template(chat, {}, "German", "English")


def test_a_model_with_only_a_sentencepiece_file_cuts_text_as_that_does():
    lines, file = [line for pair in PAIRS for line in pair], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*lines, "German: English:"]),
        model_writer=file,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    files = {"tokenizer.model": file.getvalue()}
    vocabulary = PretrainedVocabulary(files, "llama", [330, 330], 1, 2, None, [], prompt=PROMPTS[0])
    (source, target), line = vocabulary.tokenizers, "Ein Hund </s> rennt 中."
    ids = prompt_of(source.encode([line])[0], True, vocabulary.framing("de", "en"))
    expected = model.encode(f"German: {line}\nEnglish: {line}", add_bos=True)
    assert ids + target.encode([line])[0] == expected
    assert target.decode(target.encode([line])) == [line]
