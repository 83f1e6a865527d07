"""A tiny random Llama, from its prompt to fine-tuning. transformers is the oracle."""

import json
import subprocess
import sys

import pytest
import torch
from command_line import call
from small_runs import end, losses, outcome, results, rows

import mtgraph
from mtgraph.cli.hydra.compose import composed_config, inherit
from mtgraph.cli.hydra.overrides import split_arguments
from mtgraph.config.run import Job
from mtgraph.convert.importing import import_model
from mtgraph.data.synthetic import toy
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Sentence
from mtgraph.errors import UserError
from mtgraph.model.stored import load_model, save_model
from mtgraph.tokenizers.templates import INSTRUCTION
from mtgraph.training.launch import launch
from mtgraph.translation.translator import Translator

transformers, library = map(pytest.importorskip, ("transformers", "tokenizers"))

CHAT = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
PROMPT = "{source_lang}: {source}\n{target_lang}:"
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SOURCES = ["The dog runs.", "It is old. It sleeps. We go. They\u00a0stay.", "Who <|end|> is it"]
TARGETS = ["Der Hund rennt.", "Er ist alt", "Wer ist es."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the model in llama/, and a corpus."""
    folder, texts = tmp_path_factory.mktemp("language"), toy.generate()
    for lang in ("en", "de"):
        lines = texts[f"train.{lang}"].splitlines(keepends=True)
        for name, own in {"train": lines[:60], "dev": lines[60:68], "test": lines[68:72]}.items():
            (folder / f"{name}.{lang}").write_text("".join(own), "utf-8")
    steps, tokenizer = library.pre_tokenizers, library.Tokenizer(library.models.BPE())
    to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    split = steps.Split(library.Regex(WORDS), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence([split, to_bytes])
    tokenizer.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|turn|>", "<|end|>"],
        initial_alphabet=steps.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator([texts["train.en"], texts["train.de"], "a.\n" * 9999], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT
    ).save_pretrained(folder / "llama")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=400,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    return folder


@pytest.fixture(scope="module")
def oracle(folder):
    path = folder / "llama"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path)
    return transformers.LlamaForCausalLM.from_pretrained(path).eval(), tokenizer


@pytest.fixture(scope="module")
def imported(folder):
    (folder / "model").mkdir()
    save_model(folder / "model", import_model(str(folder / "llama"), "en", "de"))
    return folder / "model"


def keys(folder, run_dir, *more):
    corpus = ["dataset=custom", f"dataset.path={folder}", f"cache_dir={folder}/cache"]
    sizes = ["trainer.batch_tokens=64", "trainer.micro_batch_tokens=32", "trainer.log_every=1"]
    quick = ["decoding.max_length_ratio=0", "wandb.mode=disabled", "trainer.eval_sentences=4"]
    return [*corpus, *sizes, *quick, f"init_from=hf:{folder}/llama", f"run_dir={run_dir}", *more]


def train(folder, run_dir, *more):
    composed = composed_config(split_arguments(keys(folder, run_dir, *more))[1], [])
    config, inherited = inherit(composed, composed.hydra, run_dir)
    launch(config, Job(inherited=inherited))
    return results(run_dir)


@pytest.mark.parametrize(("lang", "name"), [("de", "German"), ("fr", "French")])
def test_greedy_translations_are_those_of_transformers(imported, oracle, lang, name):
    (model, tokenizer), expected = oracle, []
    for line in SOURCES[:2]:
        asked = INSTRUCTION.format(source=line, source_lang="English", target_lang=name)
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": asked}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        written = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
        text = tokenizer.decode(written, skip_special_tokens=True)
        expected.append(" ".join(text.split("\n")[0].split("\r")[0].splitlines()).strip())
    limits = {"max_length_ratio": 0, "max_length_extra": 12}
    found = mtgraph.load(imported).translate(SOURCES[:2], target_lang=lang, **limits)
    assert found == expected


def test_a_document_scores_as_its_whole_text_does(folder, oracle):
    (model, tokenizer), text, expected = oracle, "", []
    sources = [*SOURCES[:2], "Who is it"]
    for source, target in zip(sources, TARGETS, strict=True):
        text += PROMPT.format(source=source, source_lang="English", target_lang="German")
        first = len(tokenizer.encode(text))
        text += f" {target}\n"
        ids = torch.tensor(tokenizer.encode(text))
        log_probs = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        expected.append(log_probs[first - 1 :].sum().item())
    translator = Translator(import_model(str(folder / "llama"), "en", "de", prompt=PROMPT))
    assert translator.model.subwords.framing.merges
    assert translator.score_documents([sources], [TARGETS])[0] == pytest.approx(expected, abs=1e-3)
    # The search keeps its context in the same ids.
    subwords, options = translator.model.subwords, Options(beam=1, length_penalty=0)
    pairs = zip(subwords.source.encode(sources), subwords.target.encode(TARGETS), strict=True)
    document = [Sentence(ids, [*forced, subwords.framing.end]) for ids, forced in pairs]
    assert translator.engine.generate([document], options)[1][0].score == pytest.approx(
        expected[1], abs=1e-3
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--beam 3 --n-best 1",
        "--sample --top-k 5",
        "--mbr 3",
        "--prefix Ja",
        "--glossary terms.tsv",
        "--score in.en",
        "--documents",
        "--int8",
    ],
)
def test_translate_gives_a_line_for_each_line(imported, tmp_path, monkeypatch, capfd, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.en").write_text("The dog runs.\nHi <|end|> {name}\n", "utf-8")
    (tmp_path / "terms.tsv").write_text("dog\tKöter\n", "utf-8")
    printed = call(capfd, "translate", imported, "-i", "in.en", *flags.split()).out
    first, second = printed.splitlines()
    assert "--score" in flags or "{name}" in second
    assert ("Köter" in first) == ("glossary" in flags)
    assert first.startswith("Ja") == ("prefix" in flags)


@pytest.mark.parametrize("flags", ["--align", "--attention plot.png"])
def test_what_needs_cross_attention_is_refused(imported, tmp_path, monkeypatch, capfd, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.en").write_text("The dog runs.\n", "utf-8")
    printed = call(capfd, "translate", imported, "-i", "in.en", *flags.split(), expect=1)
    assert "cross-attention" in printed.err


def test_evaluate_and_compare(imported, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.en").write_text("A dog.\nIt runs.\n\nA cat.\nIt eats.\n", "utf-8")
    (tmp_path / "a.de").write_text("Ein Hund.\nEr rennt.\n\nEine Katze.\nSie isst.\n", "utf-8")
    files = [imported, "--source=a.en", "--reference=a.de"]
    scores = json.loads(call(capfd, "evaluate", *files, "--json").out)
    assert f"{scores['chrf']:.1f}"[:-1] in call(capfd, "compare", *files, "--format=csv").out
    assert "CXMI" in call(capfd, "evaluate", *files, "--cxmi").out
    item = {"src": "A dog. _eos It", "dst": ["Ein Hund. _eos Er", "Ein Hund. _eos Sie"]}
    (tmp_path / "set.json").write_text(json.dumps([item | {"true_ind": n} for n in (0, 1)]))
    printed = call(capfd, "evaluate", imported, "--contrastive=set.json", "--json")
    assert json.loads(printed.out)["accuracy"] == 50


@pytest.mark.parametrize(
    "more",
    [
        "optimizer=muon",
        "finetune.lora_rank=2 dataset.pairs=[en-de,de-en]",
        "dataset.context=64 dataset.documents=blank graph=bpt",
        "dataset.train=[{file:train,tag:web}]",
    ],
)
def test_a_stopped_run_goes_on_exactly(folder, tmp_path, more):
    more = [*more.split(), "trainer.eval_every=2"]
    train(folder, tmp_path / "whole", "trainer.max_steps=4", *more)
    train(folder, tmp_path / "parts", "trainer.max_steps=2", *more)
    train(folder, tmp_path / "parts", "trainer.max_steps=4", *more)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    before, *_, after = rows(tmp_path / "whole", "dev")
    assert after["nll"] < before["nll"]


def test_the_loss_is_that_of_the_targets_and_the_prompt_is_kept(folder, tmp_path):
    prompt = "{target_lang}, it's:\n{source}<|end|>"
    train(folder, tmp_path, "trainer.max_steps=1", f"finetune.prompt={prompt}")
    model = import_model(str(folder / "llama"), "en", "de", prompt=prompt)
    sides = [(folder / f"dev.{lang}").read_text("utf-8").splitlines()[::2] for lang in ("en", "de")]
    framing, targets = model.subwords.framing, model.subwords.target.encode(sides[1])
    tokens = sum(len(framing.closed(ids)[0]) + 1 for ids in targets)
    expected = -sum(Translator(model).score(*sides)) / tokens
    assert rows(tmp_path, "dev")[0]["nll"] == pytest.approx(expected, rel=1e-4)
    tuned = load_model(tmp_path)
    assert (tuned.subwords.framing, tuned.context) == (model.subwords.framing, model.context)


def test_a_users_layer_starts_from_an_imported_folder(folder, imported, tmp_path, monkeypatch):
    (tmp_path / "halved.py").write_text(
        "from mtgraph.layers import DecoderLayer\n"
        "class Halved(DecoderLayer):\n"
        "    def forward(self, states, context):\n"
        "        return (states + super().forward(states, context)) / 2\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    own = f"init_from={imported}", "model.decoder_layer._target_=halved.Halved"
    train(folder, tmp_path / "run", "trainer.max_steps=1", *own)
    sources = (folder / "test.en").read_text("utf-8").splitlines()
    found = mtgraph.load(tmp_path / "run", trust=["halved.Halved"]).translate(sources)
    assert found == (tmp_path / "run/test.hyp").read_text("utf-8").splitlines()


@pytest.mark.slow
def test_two_processes_train_the_same_model(folder, tmp_path):
    train(folder, tmp_path / "one", "trainer.max_steps=3")
    both = keys(folder, tmp_path / "two", "trainer.max_steps=3", "trainer.nproc=2")
    command = [sys.executable, "-m", "mtgraph", *both]
    code, messages = end(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    assert code == 0, messages
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["trainer.word_masking=0.1"], "needs an encoder"),
        (["model.cross_context=1"], "needs an encoder"),
        (["finetune.new_vocabulary=true"], "its own vocabulary"),
        (["finetune.prompt=Translate"], "{source} once"),
    ],
)
def test_what_cannot_work_is_refused(folder, tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        train(folder, tmp_path, *more)
