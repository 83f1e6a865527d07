import pytest
import torch
from command_line import call
from pretrained_models import SOURCES, greedy
from small_models import LINES, add_tokens, saved_model

from mtgraph.convert.importing import import_model
from mtgraph.convert.tokens import grow_tables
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


def test_new_characters_start_as_unk_and_can_be_written_without_training_their_rows(pretrained):
    old = import_model(str(pretrained("t5")[0]), "en", "de").subwords
    table = torch.randn(len(old.target), 256, generator=torch.manual_seed(0))
    rows = old.with_tokens(["dogs", "ñ", "語", "本"])[1]
    grown = grow_tables({"target_embedding": table}, rows)["target_embedding"]
    new = range(len(table), len(grown))
    assert torch.equal(grown[: len(table)], table)
    assert torch.cdist(grown[new[1:]], table).argmin(1).tolist() == [old.target.unknown] * 3
    # A state that aims at an old token still gets it, and each new one has a state that gets it.
    assert (table @ grown.T).argmax(1).tolist() == [*range(len(table))]
    states = grown[new] - grown[new] @ torch.linalg.pinv(table) @ table
    assert (states @ grown.T).argmax(1).tolist() == [*new]
    assert (states.norm(dim=1) > 1).all()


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
