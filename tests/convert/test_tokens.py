import pytest
from command_line import call
from pretrained_models import SOURCES, greedy
from small_models import LINES, saved_model

from mtgraph.convert.importing import import_model
from mtgraph.convert.tokens import add_tokens
from mtgraph.errors import UserError
from mtgraph.model.stored import load_model, save_model
from mtgraph.tokenizers.coverage import measure_coverage
from mtgraph.translation.translator import Translator

TEXTS = ["A <br> dog", "<br>A dog<br>", "A do<br>g 語 語語 r語s."]


@pytest.mark.parametrize("family", ["own", "t5", "marian_split", "m2m100", "nllb", "bart"])
def test_new_tokens_keep_spaces_and_change_nothing_else(pretrained, family, tmp_path):
    old = saved_model() if family == "own" else import_model(str(pretrained(family)[0]), "en", "de")
    save_model(tmp_path, add_tokens(add_tokens(old, ["<br>"]), ["語", "<br>", "s"]))
    new = load_model(tmp_path)
    source, size = new.subwords.source, len(old.subwords.source)
    assert source.pieces(range(size, len(source))) == ["<br>", "語"]
    encoded = source.encode(TEXTS)
    assert source.decode(encoded) == TEXTS
    assert [ids.count(size) for ids in encoded] == [1, 2, 1]
    assert source.knows("語") and not old.subwords.source.knows("語")
    assert source.encode(LINES) == old.subwords.source.encode(LINES)
    assert greedy(Translator(new), SOURCES) == greedy(Translator(old), SOURCES)


def test_a_new_row_starts_from_the_old_spelling(pretrained):
    old = import_model(str(pretrained("t5")[0]), "en", "de")
    table, tokenizer = old.network.target_embedding, old.subwords.target
    new = add_tokens(old, ["dogs", "ñ"]).network.target_embedding
    for row, ids in zip(new[len(table) :], tokenizer.encode(["dogs", "n"]), strict=True):
        assert row.allclose((table[ids].mean(0) + table.mean(0)) / 2)


@pytest.mark.parametrize(
    ("family", "token", "message"),
    [("t5", "ﬁn", "reads it as 'fin'"), ("t5", "x" * 101, "too long"), ("bart", "Fluß", "keep")],
)
def test_a_token_that_would_not_come_back_is_refused(pretrained, family, token, message):
    with pytest.raises(UserError, match=message):
        import_model(str(pretrained(family)[0]), "en", "de").subwords.with_tokens([token])


def test_coverage_counts_the_characters_that_the_model_would_read(pretrained):
    tokenizer = import_model(str(pretrained("t5")[0]), "en", "de").subwords.source
    coverage = measure_coverage(tokenizer, ["n\u0303 ñ ☃", "a\u0308…  a"])
    assert coverage == (3 / 8, {"ñ": 2, "☃": 1})


def test_the_command_reports_and_adds(pretrained, tmp_path, capfd):
    corpus, tokens = tmp_path / "train.de", tmp_path / "tokens.txt"
    corpus.write_text("ñ a ☃ ñ\n", "utf-8")
    tokens.write_bytes("\ufeff<br>\r\n\r\n two words \r\n".encode())
    command = ["import", pretrained("t5")[0], "-o", tmp_path / "model", "--source-lang", "en"]
    command += ["--target-lang", "de", "--add-characters", corpus, "--add-tokens", tokens]
    assert "tokens.txt, line 3: 'two words'" in call(capfd, *command, expect=1).err
    tokens.write_text("\n")
    assert "tokens.txt is empty" in call(capfd, *command, expect=1).err
    tokens.write_bytes("\ufeff<br>\r\n\r\n".encode())
    assert "75% of the characters are not in the vocabulary: ñ ☃" in call(capfd, *command).out
    target = load_model(tmp_path / "model").subwords.target
    assert target.pieces(range(len(target) - 3, len(target))) == ["ñ", "☃", "<br>"]
