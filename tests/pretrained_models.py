"""Small random models of each Hugging Face family, saved by transformers with real tokenizers."""

import io
import json
from functools import cache
from typing import Any, NamedTuple

import sentencepiece
import tokenizers
import torch
import transformers
from small_models import LINES
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100_CODES
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from mtgraph.data.windows import Window
from mtgraph.model.batch import make_batch

GERMAN = ["Ein Hund läuft.", "Das kleine Kind sieht ein sehr altes Haus am Fluß.", "Nein."]
CORPUS = [*LINES, *GERMAN, "translate English to German: French"]
# With a character that no vocabulary has, a ligature and an ellipsis.
SOURCES = [LINES[0], LINES[1], "A ☃ ﬁnds  two cats…"]
TASK = "translate English to German: "
STEPS = 8

T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 2, "num_layers": 2}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
T5 |= {"decoder_start_token_id": 0}
BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 3, "max_position_embeddings": 256}
for stack in ("encoder", "decoder"):
    BART |= {f"{stack}_ffn_dim": 24, f"{stack}_attention_heads": 2}
MARIAN = BART | {"activation_function": "swish", "scale_embedding": True}
# The config class and its settings, the tokenizer class, and the two language tags.
FAMILIES = {
    "t5": ("T5", T5, "T5"),
    "flan": ("T5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, "T5"),
    "mt5": ("MT5", T5 | {"num_decoder_layers": 1}, "T5"),
    "marian": ("Marian", MARIAN, "Marian"),
    "marian_tags": ("Marian", MARIAN, "Marian"),
    "marian_split": ("Marian", MARIAN | {"share_encoder_decoder_embeddings": False}, "Marian"),
    "m2m100": ("M2M100", BART, "M2M100", "en", "de"),
    "nllb": ("M2M100", BART, "Nllb", "eng_Latn", "deu_Latn"),
    "mbart25": ("MBart", BART | {"scale_embedding": True}, "MBart", "en_XX", "de_DE"),
    "mbart50": ("MBart", BART, "MBart50", "en_XX", "de_DE"),
    "bart": ("Bart", BART, "Bart"),
}


class Oracle(NamedTuple):
    """A model in transformers, used as that library's manual says for its family."""

    model: Any
    tokenizer: Any
    prefix: str = ""

    def translate(self, line, steps=STEPS, **options):
        inputs = self.tokenizer(self.prefix + line, return_tensors="pt")
        forced = self.model.generation_config.forced_bos_token_id is not None
        lengths = {"max_new_tokens": steps + forced, "min_new_tokens": 1 + forced}
        lengths |= {"max_length": None, "forced_eos_token_id": None}
        ids = self.model.generate(**inputs, num_beams=1, **lengths | options)
        return self.tokenizer.decode(ids[0], skip_special_tokens=True)


def greedy(translator, lines, steps=STEPS):
    return translator.translate(
        lines, beam=1, max_length_ratio=0, max_length_extra=steps, repair=False
    )


def batch_of(model, source, target):
    subwords = model.subwords
    window = Window(subwords.source.encode([source]), subwords.target.encode([target]))
    return make_batch([window], model.network.topology, subwords.framing)


def load_oracle(folder, prefix=""):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    return Oracle(model, transformers.AutoTokenizer.from_pretrained(folder), prefix)


def save_random_model(family, folder, **t5_pieces):
    kind, shape, tokenizer_kind, *tags = FAMILIES[family]
    raw = folder / "raw"  # What older repositories hold: no tokenizer.json.
    raw.mkdir(parents=True)
    options = _write_vocabulary(family, raw, t5_pieces)
    if any(tags):
        options |= {"src_lang": tags[0], "tgt_lang": tags[1]}
    tokenizer = getattr(transformers, f"{tokenizer_kind}Tokenizer").from_pretrained(raw, **options)
    tokenizer.save_pretrained(folder)

    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    size = (
        len(tokenizer.encoder) + 108 if family == "m2m100" else len(tokenizer) + 4 * ("T5" in kind)
    )
    if kind == "Marian":
        ids |= {"decoder_start_token_id": ids["pad_token_id"]}
        ids["decoder_vocab_size"] = len(tokenizer.decoder)
    config = getattr(transformers, f"{kind}Config")(vocab_size=size, **shape | ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    if family in ("flan", "mt5"):
        model.lm_head.weight = torch.nn.Parameter(torch.empty(size, 16))
    # A new model has zero biases and unit norms, which would hide a mistake.
    for name, weight in model.state_dict().items():
        if kind != "Marian" or "embed_positions" not in name:
            weight.normal_(
                float("norm" in name and "weight" in name), 0.1 if "bias" in name else 0.4
            )
    # So that it writes words, and not only tags.
    words = {*range(len(tokenizer))} - {*tokenizer.all_special_ids}
    model.lm_head.weight.data[[*{*range(model.lm_head.out_features)} - words]] *= 0.2
    generation = model.generation_config
    if kind == "Marian":
        generation.bad_words_ids = [[tokenizer.pad_token_id]]
    elif family == "bart":
        generation.forced_bos_token_id = tokenizer.bos_token_id
    elif any(tags):
        tag = tokenizer.convert_tokens_to_ids(f"__{tags[1]}__" if family == "m2m100" else tags[1])
        generation.decoder_start_token_id = tag if family == "mbart25" else tokenizer.eos_token_id
        generation.forced_bos_token_id = None if family == "mbart25" else tag
    model.save_pretrained(folder)
    return Oracle(model, tokenizer, prefix_of(family))


def prefix_of(family):
    return TASK if FAMILIES[family][2] == "T5" else ">>deu<< " if family == "marian_tags" else ""


def _write_vocabulary(family, folder, t5_pieces):
    """Returns the tokenizer's arguments."""
    kind = FAMILIES[family][2]
    if kind == "Bart":
        trained = tokenizers.ByteLevelBPETokenizer()
        specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        trained.train_from_iterator(CORPUS, 300, special_tokens=specials, show_progress=False)
        trained.save_model(str(folder))
    elif kind == "T5":
        (folder / "spiece.model").write_bytes(
            _train(pad_id=0, eos_id=1, unk_id=2, bos_id=-1, **t5_pieces)
        )
    elif kind == "Marian":
        models = _train(tuple(LINES)), _train(tuple(GERMAN))
        source, target = map(_pieces, models)
        for name, model in zip(["source.spm", "target.spm"], models, strict=True):
            (folder / name).write_bytes(model)
        if family == "marian_split":
            _write_ids(folder / "vocab.json", ["</s>", "<unk>", "<pad>", *source])
            _write_ids(folder / "target_vocab.json", ["</s>", "<unk>", "<pad>", *target])
            return {"separate_vocabs": True, "target_vocab_file": str(folder / "target_vocab.json")}
        tags = [">>fra<<", ">>deu<<"] if family == "marian_tags" else []
        pieces = sorted({*source, *target})
        _write_ids(folder / "vocab.json", ["</s>", "<unk>", *pieces, *tags, "<pad>"])
        return {"source_lang": "en", "target_lang": "mul" if tags else "de"}
    else:
        model = _train(model_type="unigram" if "MBart" in kind else "bpe")
        (folder / "sentencepiece.bpe.model").write_bytes(model)
        if kind == "M2M100":
            pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(_pieces(model))]
            _write_ids(folder / "vocab.json", pieces)
            return {"extra_special_tokens": [f"__{code}__" for code in M2M100_CODES["m2m100"]]}
        if kind == "Nllb":
            return {"extra_special_tokens": NLLB_CODES}
    return {}


@cache
def _train(lines=tuple(CORPUS), vocab_size=90, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def _pieces(model):
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return processor.id_to_piece(list(range(3, len(processor))))


def _write_ids(path, pieces):
    path.write_text(json.dumps({piece: row for row, piece in enumerate(pieces)}))
