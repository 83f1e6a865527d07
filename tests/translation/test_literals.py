import io

import pytest
import sentencepiece
from small_models import network, saved_model

import mtgraph
from mtgraph.tokenizers.huggingface import MappedSentencePiece
from mtgraph.tokenizers.protocol import Framing
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.translation.literals import PLACEHOLDER, UNKNOWN, Alphabet
from mtgraph.translation.translator import Translator


def vocabulary_of(letters):
    """As a pretrained one, it has an unknown token and turns ² into 2."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([f"{letters} {letters.upper()} äö 0123456789 .,:/>%!"]),
        model_writer=model,
        model_type="char",
        character_coverage=1.0,
        vocab_size=99,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    table = [processor.id_to_piece(row) for row in range(len(processor))]
    return MappedSentencePiece(model.getvalue(), table, ["<unk>", "<s>", "</s>"], [], [])


@pytest.fixture(scope="module")
def tokenizer():
    return vocabulary_of("abcdefghijklmnopqrstuvwxyz")


@pytest.fixture
def translator(tokenizer):
    model = saved_model(beam=2)
    model.subwords = Subwords(tokenizer, tokenizer, Framing(source_suffix=(2,), start=1, end=2))
    model.network = network("dense", len(tokenizer), tie="none", decoder_layers=1)
    return Translator(model)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Hi {user}, {0:.2f} {{ n }} ${dir}{}", ["{user}", "{0:.2f}", "{{ n }}", "${dir}{}"]),
        ("%s of %(all)d, %1$s, %5.1f%% %1", ["%s", "%(all)d", "%1$s", "%5.1f", "%1"]),
        (
            "(See https://a.org/b_c?d=1.) www.a.de, me@a.org.",
            ["https://a.org/b_c?d=1", "www.a.de", "me@a.org"],
        ),
        ('<a href="x">Set</a> $PATH', ['<a href="x">', "</a>", "$PATH"]),
        ("A 5% drop, 20%-share, 100%sure, $5, US$10, 3 < x > 2, a set {1, 2}", []),
    ],
)
def test_placeholders_are_told_from_prose(line, expected):
    assert PLACEHOLDER.findall(line) == expected


@pytest.mark.parametrize(
    ("line", "written", "expected"),
    [
        ("Čapek met Žižka", "?i?ka traf ?apeks Sohn", "Žižka traf Čapeks Sohn"),
        ("Hi {who}, {n} left", "? n? da, ?Who?", "{n} da, {who}"),
        ("Oil 🔥 or a ≤ b", "?l ? oder a ? b", "?l 🔥 oder a ≤ b"),
        ("2 rooms, 9 m²", "2 Zimmer, 9 m2", "2 Zimmer, 9 m²"),
        ("Apples", "?pfel", "?pfel"),
    ],
)
def test_the_source_tells_what_an_unknown_token_stands_for(tokenizer, line, written, expected):
    alphabet = Alphabet(tokenizer, tokenizer)
    text = alphabet.decode(tokenizer.encode([written])[0])
    assert text == written.replace("?", UNKNOWN)
    found = alphabet.restore(text, line, alphabet.literals(line, True, []))
    assert found == expected.replace("?", UNKNOWN)


def test_a_script_that_only_the_source_vocabulary_has_is_translated_not_copied(tokenizer):
    alphabet = Alphabet(vocabulary_of("домкт"), tokenizer)
    assert [own.forms for own in alphabet.literals("Дом ≤ кот", True, [])] == [("≤",)]


def test_even_a_random_model_loses_no_literal(translator):
    lines = ["Ask Čapek about {it} 🔥", "a ≤ b ≤ c", "Go to www.a.de/~b or 東京!", "{a} %d"]
    wanted = [["Čapek", "{it}", "🔥"], ["≤"], ["www.a.de/~b", "東京"], ["{a} %d"]]
    for line, text, literals in zip(lines, translator.translate(lines), wanted, strict=True):
        assert all(text.count(literal) == line.count(literal) for literal in literals), text


def test_an_unknown_token_that_nothing_explains_is_shown(translator, tokenizer):
    translator.constraints.forbidden[1:] = True
    ((found,),) = translator.translations([["Oil"]], max_length_ratio=0, max_length_extra=2)
    assert found.candidates[0].text == "\ufffd"
    assert "unknown" in [warning.kind for warning in found.warnings]


def test_scores_tell_unreadable_characters_apart(translator, tokenizer):
    targets = ["Ärger ≤", "Örger ≤", "東京rger ≤"]
    assert len({tuple(ids) for ids in tokenizer.encode(targets)}) == 1
    assert len({round(score, 3) for score in translator.score(["a ≤"] * 3, targets)}) == 3
    carried, other = translator.score(["a ≤"] * 2, ["b ≤", "b ≥"])
    assert carried > other + 10


def test_a_model_of_our_own_carries_a_placeholder_over(toy_run):
    (found,) = mtgraph.load(toy_run).translate(["The dog finds a {thing}."])
    assert "findet" in found and found.count("{thing}") == 1
