import json
import pickle
import shutil
import sys

import pytest
import safetensors.torch
import torch
from command_line import call
from pretrained_models import FAMILIES, GERMAN, SOURCES, TASK, batch_of, greedy, load_oracle

import mtgraph
from mtgraph.convert.importing import describe, import_model
from mtgraph.errors import UserError
from mtgraph.model.directions import in_direction
from mtgraph.model.stored import load_model, save_model
from mtgraph.storage import DamagedError, read_json
from mtgraph.tokenizers.sampling import SubwordSampler
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.translation.translator import Translator

LANGUAGES = ["--source-lang", "en", "--target-lang", "de"]


def imported(folder):
    return import_model(str(folder), "en", "de")


@pytest.fixture
def copy(pretrained, tmp_path):
    return lambda family: shutil.copytree(pretrained(family)[0], tmp_path / family)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_as(oracle, model):
    for source, target in zip(SOURCES, GERMAN, strict=True):
        batch = batch_of(model, source, target)
        inputs = oracle.tokenizer(oracle.prefix + source, text_target=target, return_tensors="pt")
        assert batch.source.ids.tolist() == inputs["input_ids"][0].tolist()
        with torch.no_grad():
            ours = model.network.logits(model.network.label_states(batch))
            theirs = oracle.model(**inputs).logits[0]
        # They also predict the forced tag before the sentence, and mBART-25 its tag after it.
        rows = slice(len(model.subwords.framing.target_prefix), len(batch.target.ids))
        assert batch.labels.tolist() == inputs["labels"][0, rows].tolist()
        kept = [row not in model.subwords.pretrained.banned for row in range(ours.shape[1])]
        torch.testing.assert_close(ours[:, kept], theirs[rows, kept], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_logits_and_greedy_translations_equal_transformers(pretrained, family, tmp_path):
    folder, oracle = pretrained(family)
    save_model(tmp_path, imported(folder))
    model = load_model(tmp_path)
    assert model.network.config == describe(str(folder)).model
    assert_same_as(oracle, model)
    # A translation is one line, so we never write a line break.
    options = {"suppress_tokens": model.subwords.target.forbidden} if family == "bart" else {}
    expected = [oracle.translate(line, **options) for line in SOURCES]
    assert greedy(Translator(model), SOURCES) == expected
    assert any(expected)


@pytest.mark.parametrize("family", ["t5", "mbart25", "mbart50", "bart"])
def test_a_model_without_tokenizer_json_has_the_same_ids(pretrained, copy, family):
    folder = copy(family)
    (folder / "tokenizer.json").unlink()
    shutil.copytree(folder / "raw", folder, dirs_exist_ok=True)
    assert_same_as(pretrained(family)[1], imported(folder))


@pytest.mark.parametrize("layout", ["shards", "half", "pickle", "no prefix"])
def test_other_layouts_of_the_weights_are_read(copy, layout):
    folder = copy("bart")
    oracle, path = load_oracle(folder), folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in oracle.model.state_dict().items()}
    path.unlink()
    if layout == "shards":
        oracle.model.save_pretrained(folder, max_shard_size="30KB")
        assert len(list(folder.glob("*.safetensors"))) > 2
    elif layout == "half":
        oracle.model.half().save_pretrained(folder)
        oracle.model.float()
    elif layout == "pickle":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        safetensors.torch.save_file({k.removeprefix("model."): w for k, w in weights.items()}, path)
    assert_same_as(oracle, imported(folder))


@pytest.mark.parametrize("family", ["marian", "marian_split"])
def test_a_stale_head_under_a_tied_marian_config_is_not_used(pretrained, copy, family, caplog):
    folder, oracle = copy(family), pretrained(family)[1]
    weights = {name: weight.clone() for name, weight in oracle.model.state_dict().items()}
    stale = weights["lm_head.weight"].normal_(0, 0.02, generator=torch.manual_seed(1))
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert_same_as(oracle, imported(folder))
    assert "The embedding is used" in caplog.text
    edit_config(folder, tie_word_embeddings=False)
    assert torch.equal(imported(folder).network.state_dict()["output_embedding"], stale)


@pytest.mark.parametrize("is_listed", [True, False])
def test_marians_pad_takes_no_probability_from_scores_and_beams(copy, is_listed):
    folder = copy("marian")
    oracle = load_oracle(folder)
    pad, generation = oracle.tokenizer.pad_token_id, oracle.model.generation_config
    oracle.model.final_logits_bias[0, pad] = 6  # As in opus-mt, it is often the likeliest.
    generation.bad_words_ids = [[pad]] if is_listed else None
    oracle.model.save_pretrained(folder)

    def log_prob(ids):
        inputs = oracle.tokenizer(SOURCES[0], return_tensors="pt")
        with torch.no_grad():
            logits = oracle.model(**inputs, labels=torch.tensor([ids])).logits[0]
        assert logits.softmax(1)[:, pad].mean() > 0.2
        logits[:, pad] = -torch.inf
        return logits.log_softmax(1)[range(len(ids)), ids].sum().item()

    translator = Translator(imported(folder))
    reference = oracle.tokenizer(text_target=GERMAN[0])["input_ids"]
    assert translator.score(SOURCES[:1], GERMAN[:1]) == pytest.approx([log_prob(reference)], 1e-4)

    inputs = oracle.tokenizer(SOURCES[0], return_tensors="pt")
    options = {"num_beams": 4, "bad_words_ids": [[pad]], "renormalize_logits": True}
    options |= {"min_new_tokens": 4, "max_new_tokens": 4, "forced_eos_token_id": None}
    beams = oracle.model.generate(**inputs, **options, num_return_sequences=4)[:, 1:].tolist()
    expected = [log_prob([*ids, oracle.tokenizer.eos_token_id]) for ids in beams]
    search = {"max_length_ratio": 0, "max_length_extra": 4, "length_penalty": 0, "repair": False}
    [[found]] = translator.candidates([SOURCES[:1]], n_best=4, **search)
    assert [each.score for each in found] == pytest.approx(sorted(expected)[::-1], 1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "min_length"),
    [
        ("t5", {"min_length": 6}, 5),
        ("bart", {"min_length": 6}, 4),
        ("mbart25", {"min_length": 6}, 5),
        ("nllb", {"min_length": 2, "min_new_tokens": 6}, 5),
    ],
)
def test_the_models_own_search_is_taken_over(copy, family, settings, min_length, caplog):
    path = copy(family) / "generation_config.json"
    settings = settings | {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3}
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    decoding = imported(path.parent).decoding
    assert (decoding.min_length, decoding.no_repeat_ngram) == (min_length, 2)
    assert describe(str(path.parent)).decoding == decoding
    assert "searches with repetition_penalty," in caplog.text


def test_the_search_of_t5s_translation_tasks_is_taken_over_and_no_other(copy):
    tasks = {"summarization": {"min_length": 30}, "translation_en_to_de": {"num_beams": 6}}
    edit_config(folder := copy("t5"), task_specific_params=tasks)
    decoding = describe(str(folder)).decoding
    assert (decoding.beam, decoding.min_length) == (6, 0)


@pytest.mark.parametrize("family", [*FAMILIES, "older t5", "older mbart50", "older bart"])
def test_text_that_spells_a_special_token_or_a_tag_stays_text(copy, family):
    folder = copy(family.split()[-1])
    if family.startswith("older"):
        (folder / "tokenizer.json").unlink()
        shutil.copytree(folder / "raw", folder, dirs_exist_ok=True)
    names = ["</s>", "<s>", "<pad>", "<unk>", "<mask>", "<extra_id_0>", "<tag:bt>"]
    names += [">>deu<<", "__de__", "deu_Latn", "de_DE"]
    subwords = imported(folder).subwords.with_tags([], ["bt"])[0]
    lines = [f"A {name} dog{name}s." for name in names] + names
    for tokenizer in subwords.source, subwords.target:
        read = {piece for ids in tokenizer.encode(lines) for piece in tokenizer.pieces(ids)}
        assert read & {*names} <= {"<unk>"}
    # With the characters of the names in the vocabulary, nothing is lost.
    tokenizer = subwords.with_tokens(sorted({*"".join(names)}))[0].source
    encoded = tokenizer.encode(lines)
    assert tokenizer.decode(encoded) == lines
    for line, ids in zip(lines, encoded, strict=True):
        assert len(tokenizer.offsets(line, ids)) == len(ids)


@pytest.mark.parametrize(
    ("family", "language", "is_lost"),
    [
        ("mbart50", "zh-TW", True),
        ("m2m100", "sr-Latn", True),
        ("t5", "zh-Hant", True),
        ("nllb", "zh-TW", False),
        ("mbart50", "zh-CN", False),
        ("t5", "de-AT", False),
    ],
)
def test_a_script_that_cannot_be_asked_for_is_named(pretrained, family, language, is_lost, caplog):
    import_model(str(pretrained(family)[0]), "en", language)
    assert (f"the script of {language}" in caplog.text) == is_lost
    if family != "t5":
        caplog.clear()
        in_direction(imported(pretrained(family)[0]), "en", language)
        assert (f"the script of {language}" in caplog.text) == is_lost


def test_a_pickle_that_would_run_code_is_refused(copy, tmp_path):
    class Writer:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = copy("t5")
    (folder / "model.safetensors").unlink()
    torch.save({"shared.weight": Writer()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="could run code"):
        imported(folder)
    assert not (tmp_path / "ran").exists()


def test_the_command_writes_a_model_folder_that_records_its_origin(pretrained, tmp_path, capfd):
    folder, oracle = pretrained("m2m100")
    printed = call(capfd, "import", folder, "-o", tmp_path / "model", *LANGUAGES)
    assert "from en to de" in printed.out
    translator = mtgraph.load(tmp_path / "model")
    assert translator.model.origin == {"name": str(folder), "revision": None, "family": "m2m_100"}
    assert greedy(translator, SOURCES[:1]) == [oracle.translate(SOURCES[0])]
    again = call(capfd, "import", folder, "-o", tmp_path / "model", *LANGUAGES, expect=1)
    assert "exists already" in again.err
    with pytest.raises(UserError, match="an mtgraph model already"):
        imported(tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "architecture gpt2. mtgraph imports Marian"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "needs code of its own"),
        ({"quantization_config": {}}, "is quantised"),
        ({"decoder_ffn_dim": 8}, "encoder_ffn_dim and decoder_ffn_dim differ"),
        ({"activation_function": "mish"}, "activation is mish"),
        ({"d_model": None}, "lacks 'd_model'"),
        ({"d_model": 32}, "do not fit config.json"),
        ({"encoder_layers": 3}, "lacks the weight encoder.layers.2"),
        ({"encoder_layers": 1}, "has the weight encoder.layers.1"),
        ({"vocab_size": 10**9}, "vocab_size"),
        ("config.json", "config.json is missing or damaged"),
        ("model.safetensors", "model.safetensors is missing or damaged"),
        ("vocab.json", "vocab.json is missing or damaged"),
        ("source.spm", "damaged tokenizer"),
    ],
)
def test_a_bad_model_gets_a_message_and_no_folder(copy, tmp_path, capfd, change, message):
    folder = copy("marian")
    if isinstance(change, dict):
        edit_config(folder, **change)
    else:
        (folder / change).write_bytes((folder / change).read_bytes()[:200])
    printed = call(capfd, "import", folder, "-o", tmp_path / "out", *LANGUAGES, expect=1)
    assert message in printed.err
    assert list(tmp_path.iterdir()) == [folder]


def test_a_missing_extra_is_named(pretrained, monkeypatch):
    folder = pretrained("t5")[0]
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UserError, match=r"mtgraph\[pretrained\]"):
        imported(folder)


def test_a_pair_that_the_model_never_saw_gets_a_warning(pretrained, tmp_path, capfd):
    languages = ["--source-lang", "de", "--target-lang", "en"]
    printed = call(capfd, "import", pretrained("marian")[0], "-o", tmp_path / "out", *languages)
    assert "names the pairs en-de, and not de-en" in printed.err


@pytest.mark.parametrize(
    ("family", "languages", "expected"),
    [
        ("t5", ("de", "el"), "translate German to Greek: "),
        ("marian_tags", ("en", "fr"), [">>fra<<"]),
        ("m2m100", ("zh-TW", "deu"), ["__zh__", "__de__"]),
        ("nllb", ("zh", "ar"), ["zho_Hans", "arb_Arab"]),
        ("nllb", ("zh-TW", "ace_Arab"), ["zho_Hant", "ace_Arab"]),
        ("mbart50", ("pt-BR", "sl_SI"), ["pt_XX", "sl_SI"]),
    ],
)
def test_another_pair_gets_its_own_prefix_and_tags(pretrained, family, languages, expected):
    subwords = imported(pretrained(family)[0]).subwords.for_languages(*languages)
    ids = [*subwords.framing.source_prefix, *subwords.framing.target_prefix]
    if family == "t5":
        assert [ids] == subwords.source.encode([expected])
    else:
        assert subwords.source.pieces(ids) == expected


def test_a_missing_language_gets_a_list_of_the_models_own(pretrained):
    with pytest.raises(UserError, match=r"no tag for the language gsw. Choose from: deu, fra\."):
        import_model(str(pretrained("marian_tags")[0]), "en", "gsw")


def test_imported_subwords_are_stored_whole_and_in_a_new_format(pretrained, tmp_path):
    subwords = imported(pretrained("nllb")[0]).subwords
    subwords.save(tmp_path)
    for again in Subwords.load(tmp_path), pickle.loads(pickle.dumps(subwords)):
        assert (again.fingerprint, again.framing) == (subwords.fingerprint, subwords.framing)
    assert subwords.for_languages("en", "fr").fingerprint != subwords.fingerprint
    with pytest.raises(UserError, match="Upgrade mtgraph"):
        read_json(tmp_path / "subwords.json", 1)
    with pytest.raises(UserError, match=r"trainer\.subword_sampling=0"):
        SubwordSampler(subwords.source, 0.1)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(DamagedError, match=r"tokenizer\.json"):
        Subwords.load(tmp_path)


@pytest.mark.slow
def test_the_real_t5_small_translates_as_in_transformers():
    name = "google-t5/t5-small"
    try:
        model = import_model(name, "en", "de")
    except UserError as error:
        if "is not in the cache" not in str(error):
            raise
        pytest.skip("needs the network")
    assert len(model.origin["revision"]) == 40
    oracle = load_oracle(name, TASK)
    assert_same_as(oracle, model)
    lines = ["The house is wonderful.", "Two cats sleep on the warm stone wall."]
    found = greedy(Translator(model), lines, 30)
    assert found == [oracle.translate(line, 30) for line in lines]
    assert found[0] == "Das Haus ist wunderbar."
