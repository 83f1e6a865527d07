import pytest

from mtgraph.data.languages import code_of, is_language, is_unspaced, script_of, similarity


@pytest.mark.parametrize(
    ("lang", "code", "script", "unspaced"),
    [
        ("de", "de", "Latn", False),
        ("ger", "de", "Latn", False),
        ("pt_br", "pt", "Latn", False),
        ("zho-CN", "zh", "Hans", True),
        ("zh_TW", "zh", "Hant", True),
        ("cmn_Hant", "zh", "Hant", True),
        ("zh-Latn", "zh", "Latn", False),
        ("yue", "yue", "Hant", True),
        ("Japanese", "ja", "Jpan", True),
        ("ja_XX", "ja", "Jpan", True),
        ("kor_Hang", "ko", "Hang", False),
        ("tha_Thai", "th", "Thai", True),
        ("mya", "my", "Mymr", True),
        ("khm_Khmr", "km", "Khmr", True),
        ("lo", "lo", "Laoo", True),
        ("bod", "bo", "Tibt", True),
        ("arb_Arab", "ar", "Arab", False),
        ("simple", "simple", None, False),
    ],
)
def test_any_form_of_a_code_gives_its_language_and_script(lang, code, script, unspaced):
    assert (code_of(lang), script_of(lang), is_unspaced(lang)) == (code, script, unspaced)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("deu_Latn", "German", 2),
        ("pt_br", "pt-BR", 2),
        ("de-AT", "de", 1),
        ("eng_Latn", "en-US", 1),
        ("zho_Hans", "zh-CN", 1),
        ("zh-Hant-TW", "zh", 1),
        ("zho_Hant", "zh-CN", 0),
        ("pt-PT", "pt-BR", 0),
        ("srp_Cyrl", "sr-Latn", 0),
        ("de", "nl", 0),
        ("de word count", "de", 0),
    ],
)
def test_codes_agree_unless_language_script_or_region_differ(first, second, expected):
    assert similarity(first, second) == similarity(second, first) == expected


def test_everyday_words_are_not_taken_for_languages():
    assert all(map(is_language, ["fr", "khm", "Khmer", "ace_Arab", "mya"]))
    assert not any(map(is_language, ["dev", "val", "txt", "src", "tgt", "id", "eu", "new", ""]))
