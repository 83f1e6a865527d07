"""What real repositories have, and the models that transformers saves today do not."""

import shutil

import pytest
import transformers
from pretrained_models import save_random_model

from mtgraph.convert.exporting import export_model
from mtgraph.convert.importing import import_model
from mtgraph.errors import UserError
from mtgraph.tokenizers.pretrained import PretrainedVocabulary
from mtgraph.tokenizers.tagging import find_tag


@pytest.mark.parametrize(("size", "name"), [(250_054, "MBart50"), (250_027, "MBart")])
def test_an_mbart_that_names_no_tokenizer_is_told_by_its_size(size, name):
    files = {"tokenizer_config.json": b'{"additional_special_tokens": null}'}
    vocabulary = PretrainedVocabulary(files, "mbart", [size, size], 2, 2, None, [])
    assert vocabulary.spec.class_name == f"{name}Tokenizer"


@pytest.mark.parametrize(
    ("codes", "language", "expected"),
    [
        ("kor_Hang deu_Latn", "ko", "kor_Hang"),
        ("pbt_Arab arb_Arab", "ps", "pbt_Arab"),
        ("nob_Latn nno_Latn", "no", "nob_Latn"),
        ("cmn cmn_Hans cmn_Hant", "zh", "cmn_Hans"),
        ("cmn cmn_Hans cmn_Hant", "zh-HK", "cmn_Hant"),
        ("por pob", "pt-BR", "pob"),
        ("por pob", "pt", "por"),
        ("por pob", "pt-PT", "por"),
        ("por spa", "pt-BR", "por"),
        ("fr fr_CA fr_FR", "fr-CA", "fr_CA"),
        ("fr fr_CA fr_FR", "fr-BE", "fr"),
        ("pt pt_br pt_PT", "pt-BR", "pt_br"),
    ],
)
def test_a_standard_code_finds_its_tag(codes, language, expected):
    assert find_tag(language, {code: code for code in codes.split()}) == expected


def test_an_export_keeps_the_bytes_in_which_mt5_spells_a_rare_character(tmp_path):
    save_random_model("mt5", tmp_path, byte_fallback=True, vocab_size=350)
    (tmp_path / "tokenizer.json").unlink()
    shutil.copy(tmp_path / "raw/spiece.model", tmp_path)
    export_model(import_model(str(tmp_path), "en", "de"), "transformers", tmp_path / "out", None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.decode(tokenizer("A 🦙.").input_ids, skip_special_tokens=True) == "A 🦙."


def test_tokens_added_in_transformers_are_not_exported_by_the_older_file(tmp_path):
    tokenizer = save_random_model("t5", tmp_path).tokenizer
    shutil.copy(tmp_path / "raw/spiece.model", tmp_path)
    assert import_model(str(tmp_path), "en", "de").subwords.sentencepiece_models()
    tokenizer.add_tokens(["<br>"])
    tokenizer.save_pretrained(tmp_path)
    assert not import_model(str(tmp_path), "en", "de").subwords.sentencepiece_models()
    tokenizer.add_tokens(["<2en>"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="MADLAD"):
        import_model(str(tmp_path), "en", "de")
