import gzip

import pytest
from small_models import subwords

from mtgraph.translation import pieces


@pytest.mark.parametrize(
    "marked",
    [
        "A dog runs. |It rains! |Why? |Nobody knows… |Fine",
        "Dr. Li met Mrs. J. K. Ito of the U.S. Navy on St. Mark's Square. |Prof. Lang left.",
        'He said, "Stop." |"Why?" she asked. |(Nobody knew.) |It costs 3.50 at No. 7.',
        "Am 3. Mai kam sie bzw. Paul, z. B. Ärzte usw. Auch er kam 2019. |Über Nacht.",
        "Il dit : « Viens. » |« Non ! » |¿Qué pasa?",
        "Save it as HTML. |Then ask MRS. LI.",
        "see you at five . |i will wait e.g. here .",
        "Wait... what? |Yahoo! is a firm.",
        "狗在跑。|他说：“好！”|下雨了。",
        "कुत्ता दौड़ता है। |बारिश हो रही है।",
        "..." * 30_000,
    ],
    ids=lambda marked: ascii(marked[:12]),
)
def test_sentences_end_where_a_reader_would_end_them(marked):
    assert pieces.sentences(marked.replace("|", "")) == [s.strip() for s in marked.split("|")]


def test_the_training_lines_decide_how_long_a_line_may_be_whole():
    lengths = list(range(1, 102))
    assert pieces.longest_whole_line(["It runs. She sits.", *["Dr. Li runs."] * 99], lengths) == 100
    assert pieces.longest_whole_line(["It runs. She sits.", *["Dr. Li runs."] * 999], lengths) == 0


def test_a_model_of_unknown_training_lengths_gets_test_sets_whole(corpora):
    lines = (corpora / "ntrex/newstest2019-src.eng.txt").read_text("utf-8").splitlines()
    lines += gzip.decompress((corpora / "multi30k/val.de.gz").read_bytes()).decode().splitlines()
    assert all(pieces.for_model(line, len(line) // 3, None) == [line] for line in lines)


@pytest.mark.parametrize("text", ["A dog runs. " * 9 + "No.", "a dog " * 30 + "x", "雪" * 40])
def test_pieces_lose_nothing_and_end_where_text_can(text):
    tokenizer = subwords().source
    (ids,) = tokenizer.encode([text])
    parts = pieces.cut(ids, 20, tokenizer)
    assert [token for part in parts for token in part] == ids
    assert max(map(len, parts)) <= 20
    texts = tokenizer.decode(parts)
    assert (" " if " " in text else "").join(texts) == text
    assert all(part.endswith(".") for part in texts) == text.endswith(".")
