import pytest
from sacrebleu.tokenizers import tokenizer_ja_mecab, tokenizer_ko_mecab, tokenizer_spm
from small_models import subwords

from mtgraph.errors import UserError
from mtgraph.evaluation.metrics import score
from mtgraph.metrics import tokenization
from mtgraph.metrics.tokenization import bleu_metric, default_tokenizer, tokenizer_in

MECAB = {"ja": tokenizer_ja_mecab, "ko": tokenizer_ko_mecab}


@pytest.fixture(autouse=True)
def fresh_notices():
    tokenization._or_characters.cache_clear()
    yield
    tokenization._or_characters.cache_clear()


@pytest.fixture
def no_mecab(monkeypatch):
    for module in MECAB.values():
        monkeypatch.setattr(module, "MeCab", None)


@pytest.mark.parametrize(
    ("tokenizer", "codes"),
    [
        ("zh", "zh zho-CN zh_Hant zh_tw cmn cmn_Hans yue yue_Hant lzh Chinese"),
        ("char", "my mya bur mya_Mymr km khm_Khmr lo lao bo bod_Tibt dz th tha_Thai TH shn"),
        ("char", "ja jpn jpn_Jpan ja-JP ko kor kor_Hang ko_KR"),
        ("13a", "de deu_Latn pt_BR ru ar hi vi zh_Latn tgt"),
    ],
)
def test_the_tokeniser_fits_the_script_in_any_form_of_code(no_mecab, tokenizer, codes):
    found = {code: default_tokenizer(code, ["a"]) for code in codes.split()}
    assert found == dict.fromkeys(codes.split(), tokenizer)


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("我们今天去公园了", "zh"),
        ("東京大学に行きます", "char"),
        ("ခွေးပြေးနေသည်", "char"),
        ("개가 달린다", "char"),
        ("Das Zeichen 雪 heißt Schnee", "13a"),
        ("3 1 4 1", "13a"),
    ],
)
def test_where_the_code_names_no_script_the_references_do(no_mecab, text, tokenizer):
    scores = score([text], [text], "target")
    assert (tokenizer_in(scores["signature"]), scores["bleu"]) == (tokenizer, pytest.approx(100))


def test_chinese_is_counted_in_characters():
    bleu = score(["我们今天去学校了"], ["我们今天去公园了"], "zh")["bleu"]
    assert bleu == pytest.approx(100 * (6 / 8 * 4 / 7 * 3 / 6 * 2 / 5) ** 0.25)


@pytest.mark.parametrize("lang", MECAB)
def test_without_mecab_one_notice_names_the_package(no_mecab, caplog, lang):
    assert [default_tokenizer(lang, ["a"]) for _ in range(2)] == ["char", "char"]
    assert caplog.text.count(f"pip install 'sacrebleu[{lang}]'") == 1
    with pytest.raises(UserError, match=rf"pip install 'sacrebleu\[{lang}\]'"):
        bleu_metric(f"{lang}-mecab")


@pytest.mark.parametrize("lang", MECAB)
def test_with_mecab_the_score_is_sacrebleus_default(caplog, lang):
    if MECAB[lang].MeCab is None:
        pytest.skip(f"sacrebleu[{lang}] is not installed")
    assert tokenizer_in(score(["犬"], ["犬"], lang)["signature"]) == f"{lang}-mecab"
    assert not caplog.text


def test_a_tokeniser_that_needs_a_model_says_where_to_put_it(monkeypatch, tmp_path, caplog):
    served = tmp_path / "flores.model"
    monkeypatch.setattr(tokenizer_spm, "SACREBLEU_DIR", str(tmp_path))
    monkeypatch.setitem(tokenizer_spm.SPM_MODELS["flores101"], "url", served.as_uri())
    with pytest.raises(UserError, match=f"Save {served.as_uri()} as {tmp_path}/models/flores"):
        bleu_metric("flores101")
    served.write_bytes(subwords().source.model)
    assert tokenizer_in(score(["a"], ["a"], "de", tokenize="spm")["signature"]) == "flores101"
    assert "WARNING" not in caplog.text
