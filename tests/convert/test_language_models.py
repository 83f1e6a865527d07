"""Decoder-only models, with transformers as the oracle."""

import json
import re
import shutil
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from command_line import call
from language_models import (
    MODELS,
    PROMPT,
    generate,
    load_language_model,
    old_config,
    save_language_model,
)
from pretrained_models import GERMAN, STEPS, greedy
from small_models import LINES, add_tokens

import mtgraph
from mtgraph import memory
from mtgraph.convert.exporting import export_model
from mtgraph.convert.hub import Repository
from mtgraph.convert.importing import describe, import_model
from mtgraph.data.windows import Window
from mtgraph.decoding.engine import Engine
from mtgraph.errors import UserError
from mtgraph.model.stored import load_model
from mtgraph.translation.loading import keep_matrices_half
from mtgraph.translation.translator import Translator

LANGUAGES = "--source-lang=en", "--target-lang=de"
NOT_IN_CTRANSLATE2 = {"hunyuan": "after RoPE", "qwen2_yarn": "YaRN", "qwen3_yarn": "YaRN"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @lru_cache
    def of(name, dtype=torch.float32):
        folder = tmp_path_factory.mktemp(name)
        return folder, *save_language_model(name, folder, dtype, max_shard_size="40KB")

    return of


def logits_of(model, source=LINES[0], target=GERMAN[1]):
    """Of the target's tokens, with the ids of the whole text."""
    subwords, network = model.subwords, model.network
    sides = subwords.source.encode([source]), subwords.target.encode([target])
    batch = network.batch([Window(*([np.array(ids)] for [ids] in sides))], subwords.framing)
    with torch.no_grad():
        return network.logits(network.label_states(batch)), batch.target.ids


def assert_same_logits(model, oracle):
    found, ids = logits_of(model)
    with torch.no_grad():
        expected = oracle(input_ids=ids[None].long()).logits[0, -len(found) :]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def edited(folder, to, **settings):
    path = shutil.copytree(folder, to) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(to)


def words(texts):
    return [text.split() for text in texts]


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_translations_equal_those_of_transformers(saved, name):
    folder, oracle, tokenizer = saved(name)
    model = import_model(str(folder), "en", "de", prompt=PROMPT)
    assert_same_logits(model, oracle)
    expected = [generate(oracle, tokenizer, line) for line in LINES[:2]]
    assert words(greedy(Translator(model), LINES[:2])) == words(expected)
    assert any(expected)


@pytest.mark.parametrize("name", MODELS)
def test_the_config_of_transformers_4_reads_like_that_of_5(saved, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(old_config(name)))
    assert describe(str(tmp_path)).model == describe(str(saved(name)[0])).model


def test_gemma_3_has_the_defaults_that_its_config_leaves_out(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"model_type": "gemma3_text", "sliding_window": 1024}
    config = {"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, _, decoding, origin = describe(str(tmp_path))
    assert model.parameter_count(262_208, 262_208) == 3_880_263_168  # Gemma 3 4B, without images
    assert model.layer_windows == [1024] * 5 + [0]
    assert (origin["family"], decoding.beam) == ("gemma3_text", 1)
    assert decoding.batch_tokens < 2048


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "scaled by longrope"),
        ("llama", {"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        ("llama", {"num_hidden_layers": 2}, "has the weight layers.2"),
        ("llama", {"tie_word_embeddings": False}, "lacks the weight lm_head.weight"),
        ("llama", {"num_key_value_heads": 4}, "do not fit config.json"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 3}, "has chunked_attention"),
        ("gemma3", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ("hunyuan", {"use_cla": True}, "sets use_cla"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(saved, name, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        import_model(edited(saved(name)[0], tmp_path / "in", **settings), "en", "de")


def test_a_model_that_is_too_large_is_refused_before_its_weights(
    saved, tmp_path, monkeypatch, capfd
):
    monkeypatch.delattr(Repository, "read_weights")
    command = "import", saved("llama")[0], "-o", tmp_path / "new" / "out", *LANGUAGES
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=50_000))
    assert f"on the disk of {tmp_path}" in call(capfd, *command, expect=1).err
    monkeypatch.setattr(memory, "machine_limit", lambda: 50_000)
    assert "GiB of memory" in call(capfd, *command, expect=1).err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "dtype"), [("gemma2", torch.bfloat16), ("qwen2", torch.float16)])
def test_weights_keep_their_precision_on_the_way_in_and_out(saved, name, dtype, tmp_path, capfd):
    (folder, oracle, _), ours, out = saved(name, dtype), tmp_path / "ours", tmp_path / "out"
    call(capfd, "import", folder, "-o", ours, *LANGUAGES, "--prompt", PROMPT)
    for key, weight in safetensors.torch.load_file(ours / "model.safetensors").items():
        assert weight.dtype == (torch.float32 if name == "gemma2" and "norm" in key else dtype)
    assert f"{oracle.num_parameters():,}" in call(capfd, "inspect", ours).out
    assert_same_logits(load_model(ours), oracle)
    half = load_model(ours, as_stored=True)
    assert (
        keep_matrices_half(half.network).decoder_layers[0].feed_forward.gate.weight.dtype == dtype
    )
    assert_same_logits(half, oracle)

    call(capfd, "export", ours, "--format", "transformers", "-o", out)
    written = safetensors.torch.load_file(out / "model.safetensors")
    assert {weight.dtype for weight in written.values()} == {dtype}
    torch.testing.assert_close(load_language_model(out).state_dict(), oracle.state_dict())


def test_a_large_export_is_written_in_shards(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("mtgraph.convert.to_transformers.SHARD_BYTES", 50_000)
    folder, oracle, _ = saved("llama")
    export_model(import_model(str(folder), "en", "de"), "transformers", tmp_path / "out", None)
    assert len(list(tmp_path.glob("out/model-*-of-*.safetensors"))) == 3
    found = load_language_model(tmp_path / "out")
    torch.testing.assert_close(found.state_dict(), oracle.state_dict())


def test_pickled_shards_and_added_tokens_are_imported(saved, tmp_path, capfd):
    folder, oracle, _ = saved("llama3")
    copy = shutil.copytree(folder, tmp_path / "in", ignore=shutil.ignore_patterns("model*"))
    weights = oracle.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    files = {key: f"part-{number % 2}.bin" for number, key in enumerate(weights)}
    for file in {*files.values()}:
        torch.save({key: weights[key] for key in weights if files[key] == file}, copy / file)
    (copy / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "tokens").write_text("<br>\n")
    more = "--add-tokens", tmp_path / "tokens"
    call(capfd, "import", copy, "-o", tmp_path / "out", *LANGUAGES, *more)
    expected = add_tokens(import_model(str(folder), "en", "de"), ["<br>"]).network.state_dict()
    torch.testing.assert_close(load_model(tmp_path / "out").network.state_dict(), expected)


@pytest.mark.parametrize("graph", ["bpt", "window", "dependency", "bpt+repeats"])
@pytest.mark.parametrize("name", ["qwen2", "t5", "bart"])
def test_any_family_takes_any_graph(saved, pretrained, name, graph, tmp_path, capfd):
    folder = (saved if name in MODELS else pretrained)(name)[0]
    call(capfd, "import", folder, "-o", tmp_path, *LANGUAGES, "--graph", graph)
    model = load_model(tmp_path)
    assert model.network.config.spans == "pooled"
    if graph == "dependency":  # It reads a tree, which these sentences lack.
        assert model.network.topology.reads_annotations
        return
    found, dense = logits_of(model)[0], logits_of(import_model(str(folder), "en", "de"))[0]
    assert found.isfinite().all() and not found.equal(dense)


def test_a_wrong_graph_or_prompt_is_refused(saved, pretrained):
    with pytest.raises(UserError, match="no graph btp"):
        import_model(str(saved("llama")[0]), "en", "de", graph="btp")
    with pytest.raises(UserError, match="Leave out --prompt"):
        import_model(str(pretrained("t5")[0]), "en", "de", prompt=PROMPT)


def test_a_document_is_read_whole(saved, tmp_path, capfd):
    folder = saved("mistral_whole")[0]
    call(capfd, "import", folder, "-o", tmp_path, *LANGUAGES, "--prompt", PROMPT)
    model = mtgraph.load(tmp_path)
    alone = model.score(LINES[:3], GERMAN)
    [together] = model.score_documents([LINES[:3]], [GERMAN])
    assert together[0] == pytest.approx(alone[0], abs=1e-3)
    assert together[2] != pytest.approx(alone[2], abs=1e-3)


def test_only_the_line_that_lost_a_sentence_is_translated_again(saved, tmp_path, capfd):
    call(capfd, "import", saved("mistral_whole")[0], "-o", tmp_path, *LANGUAGES, "--prompt", PROMPT)
    document = [LINES[0], "The dog runs. The cat sleeps.", LINES[1]]
    translator = mtgraph.load(tmp_path)
    # It may write one letter, once, and must then end.
    letter, end = translator.alphabet.target.encode(["a"])[0][-1], translator.engine.framing.end
    translator.constraints.forbidden[:] = True
    translator.constraints.forbidden[[letter, end]] = False
    with mock.patch.object(Engine, "generate", autospec=True, side_effect=Engine.generate) as spy:
        translator.translations([document], no_repeat_ngram=1)
    assert [list(map(len, call.args[1])) for call in spy.call_args_list] == [[3], [2]]


@pytest.mark.slow
def test_a_tuned_model_is_averaged_and_exported_in_fp32(saved, cache, tmp_path, capfd):
    run, mean, out = tmp_path / "run", tmp_path / "mean", tmp_path / "out"
    settings = [f"init_from=hf:{saved('gemma2', torch.bfloat16)[0]}", f"run_dir={run}"]
    settings += ["dataset=custom", f"dataset.path={cache}/corpus", f"cache_dir={cache}"]
    settings += ["finetune.lora_rank=2", "trainer.max_steps=2", "trainer.save_every=1"]
    call(capfd, *settings, "decoding.max_length_ratio=0", "wandb.mode=disabled")
    call(capfd, "average", run, "--last", "2", "-o", mean)
    call(capfd, "export", mean, "--format", "transformers", "-o", out)
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
    assert_same_logits(load_model(mean), load_language_model(out))


def as_the_card_says(folder, lines):
    program = re.search(r"```python\n.*?\n\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    setup, rest = re.split(r"\n(?=ids =)", program)
    names = {"folder": str(folder)}
    exec(setup, names)
    for line in lines:
        names["line"] = line
        exec(rest, names)
        yield names["translation"]


def assert_exports_alike(model, kind, folder):
    model.decoding = replace(model.decoding, max_length_ratio=0, max_length_extra=STEPS)
    export_model(model, kind, folder, None)
    expected = greedy(Translator(model), LINES[:2])
    assert words(as_the_card_says(folder, LINES[:2])) == words(expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transformers", "ctranslate2"])
@pytest.mark.parametrize("name", MODELS)
def test_an_export_translates_alike(saved, name, kind, tmp_path):
    prompt = PROMPT if "_" in name else None
    model = import_model(str(saved(name)[0]), "en", "de", prompt=prompt)
    if kind == "ctranslate2" and name in NOT_IN_CTRANSLATE2:
        with pytest.raises(UserError, match=f"{NOT_IN_CTRANSLATE2[name]}.*\nUse --format trans"):
            export_model(model, kind, tmp_path / "out", None)
    else:
        assert_exports_alike(model, kind, tmp_path / "out")


@pytest.mark.parametrize("kind", ["transformers", "ctranslate2"])
def test_added_tokens_are_exported(saved, kind, tmp_path):
    model = add_tokens(import_model(str(saved("llama")[0]), "en", "de"), ["<br>"])
    assert_exports_alike(model, kind, tmp_path / "out")


def test_a_setting_that_its_family_lacks_is_not_lost_in_an_export(saved, tmp_path):
    model = import_model(str(saved("llama")[0]), "en", "de")
    model.network.config = replace(model.network.config, layer_windows=[4096], logit_cap=90.0)
    with pytest.raises(UserError, match=r"model.logit_cap=0.0 model.layer_windows=\[\]"):
        export_model(model, "transformers", tmp_path / "out", None)
