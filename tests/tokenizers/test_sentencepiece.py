import random

import pytest

from mtgraph.data.synthetic import toy
from mtgraph.storage import DamagedError
from mtgraph.tokenizers import sentencepiece as module
from mtgraph.tokenizers.protocol import BOS, EOS, PAD, UNK
from mtgraph.tokenizers.subwords import Subwords, train_subwords


@pytest.fixture(scope="module")
def text():
    files = toy.generate()
    odd = ["<s> a </s> <unk>", "lone\rreturn", "tab\there"] * 20
    return [files[f"dev.{lang}"].splitlines() + odd for lang in ("en", "de")]


@pytest.fixture(scope="module")
def vocabulary(text):
    return train_subwords(*text, 500, joint=True).source


def test_any_text_survives_a_round_trip(vocabulary):
    parts = [" ", "  ", "\t", "\u2581", "<s>", "</s>", "<unk>", "<0x41>", "Hund", "ä", "a\u0308"]
    parts += ["²", "…", "，", "😀", "\0", "\r", "\u2028", "\ufeff", "\ufffd", "\xa0", "\u2585"]
    rng = random.Random(0)
    lines = ["".join(rng.choices(parts, k=rng.randrange(7))) for _ in range(2000)]
    encoded = vocabulary.encode(lines)
    assert vocabulary.decode(encoded) == lines
    assert {PAD, UNK, BOS, EOS}.isdisjoint(token for ids in encoded for token in ids)


def test_exactly_the_line_breaks_and_unusable_specials_are_forbidden(vocabulary):
    texts = vocabulary.decode([[token] for token in range(len(vocabulary))])
    breaks = {token for token, text in enumerate(texts) if "\n" in text or "\r" in text}
    assert len(breaks) >= 2
    assert set(vocabulary.forbidden) == {PAD, UNK, BOS} | breaks


def test_ids_do_not_depend_on_the_core_count(text, monkeypatch):
    results = []
    for cores in (1, 4):
        monkeypatch.setattr(module, "_cores", lambda cores=cores: cores)
        subwords = train_subwords(*text, 500, joint=True)
        results.append((subwords.fingerprint, subwords.source.encode(text[1] * 5)))
    assert results[0] == results[1]


def test_a_large_script_fits_a_small_vocabulary():
    lines = ["".join(chr(0x4E00 + i * j % 3000) for j in range(20)) for i in range(500)]
    vocabulary = train_subwords(lines, lines, 400, joint=True).source
    assert len(vocabulary) == 400
    assert vocabulary.decode(vocabulary.encode(lines)) == lines


@pytest.mark.parametrize("joint", [True, False])
def test_saved_subwords_load_and_damage_is_noticed(text, tmp_path, joint):
    subwords = train_subwords(*text, 400, joint)
    subwords.save(tmp_path)
    loaded = Subwords.load(tmp_path)
    assert (loaded.joint, loaded.fingerprint) == (joint, subwords.fingerprint)
    assert loaded.target.encode(text[1]) == subwords.target.encode(text[1])
    model = next(tmp_path.glob("*.spm"))
    model.write_bytes(model.read_bytes()[:-9])
    with pytest.raises(DamagedError, match=model.name):
        Subwords.load(tmp_path)


def test_a_character_is_known_unless_it_is_spelt_in_bytes(vocabulary):
    assert [vocabulary.knows(character) for character in "e 😀\u2581"] == [True, True, False, False]
