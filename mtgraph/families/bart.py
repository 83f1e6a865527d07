"""BART, and the families with its layers: Marian (opus-mt), M2M100 with NLLB, and mBART."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtgraph.config.model import ModelConfig
from mtgraph.errors import UserError
from mtgraph.families.family import (
    Family,
    Slot,
    Tables,
    TokenizerSpec,
    Weights,
    our_activation,
    their_activation,
)

log = logging.getLogger(__name__)

FIXED = {
    "norm": "post",
    "norm_type": "layer",
    "norm_eps": 1e-5,
    "bias": True,
    "embedding_norm": True,
    "scale_attention": True,
    "scale_output": False,
    "output_bias": True,
    "gated": False,
    "positions": "absolute",
    "absolute": "learned",
}
# Our key, and theirs.
KEYS = {
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "dim": "d_model",
    "ff_dim": "encoder_ffn_dim",
    "heads": "encoder_attention_heads",
    "max_positions": "max_position_embeddings",
    "scale_embedding": "scale_embedding",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
}
# What transformers takes where an older config.json is silent.
DEFAULTS = {
    "max_position_embeddings": 1024,
    "scale_embedding": False,
    "activation_function": "gelu",
    "dropout": 0.1,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "tie_word_embeddings": True,
}
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
# An output bias that leaves a token no probability. Label smoothing averages it into the loss, so
# it is no lower than that takes.
IMPOSSIBLE = -1000.0
MBART50_SIZE = 250_054
# In the order of their ids, for the repositories that store no list. mBART-25 has the first 25.
MBART_TAGS = (  # noqa: SIM905
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT "
    "lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL "
    "hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN "
    "th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
).split()
M2M100_LANGUAGES = {
    "m2m100": (
        "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl "
        "gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml "
        "mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl "
        "tn tr uk ur uz vi wo xh yi yo zh zu"
    ),
    "wmt21": "en ha is ja cs ru zh de",
}


class Bart(Family):
    position_offset = 2

    def our_config(self, theirs: Mapping[str, Any]) -> ModelConfig:
        theirs = {**DEFAULTS, **theirs}
        for key in ("ffn_dim", "attention_heads"):
            if theirs[f"encoder_{key}"] != theirs[f"decoder_{key}"]:
                raise UserError(f"encoder_{key} and decoder_{key} differ, and ours are one key.")
        ours = {key: theirs[name] for key, name in KEYS.items()}
        ours["activation"] = our_activation(theirs["activation_function"])
        if theirs.get("share_encoder_decoder_embeddings", True):
            ours["tie"] = "all" if theirs["tie_word_embeddings"] else "inputs"
        else:
            ours["tie"] = "target" if theirs["tie_word_embeddings"] else "none"
        return ModelConfig(**ours, **self.fixed)

    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        return {name: getattr(config, key) for key, name in KEYS.items()} | {
            "activation_function": their_activation(config.activation),
            "decoder_ffn_dim": config.ff_dim,
            "decoder_attention_heads": config.heads,
            "encoder_layerdrop": 0.0,
            "decoder_layerdrop": 0.0,
            "tie_word_embeddings": config.tie == "all",
            "vocab_size": sizes[0],
        }

    def weight_names(self, config: ModelConfig) -> dict[str, list[str]]:
        modules, names = {}, {}
        for stack, side in ("encoder", "source"), ("decoder", "target"):
            for n in range(getattr(config, f"{stack}_layers")):
                for ours, parts in _layer(stack == "decoder").items():
                    theirs = [f"{stack}.layers.{n}.{part}" for part in parts]
                    modules[f"{stack}_layers.{n}.{ours}"] = theirs
            if config.norm == "pre":
                modules[f"{stack}_norm"] = [f"{stack}.layer_norm"]
            if config.embedding_norm:
                modules[f"{side}_norm"] = [f"{stack}.layernorm_embedding"]
            if config.absolute == "learned":
                names[f"{side}_positions"] = [f"{stack}.embed_positions.weight"]
        return names | {
            f"{ours}.{kind}": [f"{part}.{kind}" for part in parts]
            for ours, parts in modules.items()
            for kind in ("weight", "bias")
        }

    def their_weights(self, config: ModelConfig, layers: Weights, tables: Weights) -> Weights:
        target = tables["target_embedding"]
        source = tables.get("source_embedding", target)
        theirs = {f"model.{name}": weight for name, weight in layers.items()}
        theirs["model.shared.weight"] = source
        if config.tie != "all":
            theirs["model.encoder.embed_tokens.weight"] = source
            theirs["model.decoder.embed_tokens.weight"] = target
            theirs["lm_head.weight"] = tables.get("output_embedding", target)
        if config.output_bias:
            bias = tables.get("output_bias", target.new_zeros(len(target)))
            theirs["final_logits_bias"] = bias[None]
        return theirs

    def tokenizer(
        self, files: Mapping[str, bytes], settings: Mapping[str, Any], size: int
    ) -> TokenizerSpec:
        return TokenizerSpec(
            "BartTokenizer",
            SPECIALS,
            uses_json=True,
            source_prefix=["<s>"],
            target_prefix=[Slot.FORCED],
        )

    def export_changes(self, config: ModelConfig, is_joint: bool) -> Iterator[str]:
        yield from super().export_changes(config, is_joint)
        if config.heads * config.head_size != config.dim:
            yield "model.head_dim=null"


class Marian(Bart):
    """Converted from Marian, which has no <pad>, and may have a vocabulary for each side."""

    start_key = "pad_token_id"

    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        return super().their_config(config, sizes) | {
            "share_encoder_decoder_embeddings": config.tie in ("all", "inputs"),
            "tie_word_embeddings": config.tie in ("all", "target"),
            "decoder_vocab_size": sizes[1],
        }

    def their_weights(self, config: ModelConfig, layers: Weights, tables: Weights) -> Weights:
        theirs = super().their_weights(config, layers, tables)
        if "source_embedding" in tables:
            del theirs["model.shared.weight"]
        return theirs

    def tokenizer(
        self, files: Mapping[str, bytes], settings: Mapping[str, Any], size: int
    ) -> TokenizerSpec:
        target_ids = "target_vocab.json" if settings.get("separate_vocabs") else "vocab.json"
        return TokenizerSpec(
            "MarianTokenizer",
            specials=["<pad>", "</s>", "<unk>"],
            models=["source.spm", "target.spm"],
            id_files=["vocab.json", target_ids],
            source_prefix=[Slot.TARGET_TAG],
            tag_pattern=r">>(\w+)<<",
        )

    def named_pairs(
        self, theirs: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> list[list[str]]:
        pair = [settings.get(f"{side}_lang") or "" for side in ("source", "target")]
        # A longer name may be that of a group of languages.
        return [pair] if all(len(language) == 2 for language in pair) else []

    def export_changes(self, config: ModelConfig, is_joint: bool) -> Iterator[str]:
        return super().export_changes(config, is_joint=True)

    def our_tables(
        self, theirs: Mapping[str, Any], config: ModelConfig, banned: Sequence[int]
    ) -> tuple[ModelConfig, Tables]:
        # Some opus-mt repositories hold an lm_head that was never trained, under a tied config.
        tied = {
            "all": ["shared", "decoder.embed_tokens", "encoder.embed_tokens"],
            "target": ["decoder.embed_tokens"],
        }.get(config.tie, [])
        if found := [theirs[name] for part in tied if (name := f"{part}.weight") in theirs]:
            if not theirs.get("lm_head.weight", found[0]).equal(found[0]):
                log.warning(
                    "The model's lm_head differs from its embedding, to which its config.json ties "
                    "it. The embedding is used."
                )
            theirs = {**theirs} | {f"{part}.weight": found[0] for part in [*tied, "lm_head"]}
        config, tables = super().our_tables(theirs, config, banned)
        # The added row takes much of the probability, so it must go before the softmax.
        tables["output_bias"][list(banned)] = IMPOSSIBLE
        return config, tables

    def banned_ids(self, theirs: Mapping[str, Any]) -> set[int]:
        return super().banned_ids(theirs) | {theirs["pad_token_id"]}


class M2M100(Bart):
    def our_config(self, theirs: Mapping[str, Any]) -> ModelConfig:
        defaults = {"scale_embedding": True, "activation_function": "relu"}
        return super().our_config({**defaults, **theirs})

    def tokenizer(
        self, files: Mapping[str, bytes], settings: Mapping[str, Any], size: int
    ) -> TokenizerSpec:
        if "vocab.json" not in files:
            nllb = _tagged("NllbTokenizer", r"([a-z]{3}_[A-Z][a-z]{3})", settings)
            return replace(nllb, uses_json=True)
        languages = M2M100_LANGUAGES[settings.get("language_codes", "m2m100")].split()
        return replace(
            _tagged("M2M100Tokenizer", r"__([a-z]{2,3})__", settings),
            id_files=["vocab.json"],
            last_pieces=[f"__{language}__" for language in languages],
        )


class MBart(Bart):
    def tokenizer(
        self, files: Mapping[str, bytes], settings: Mapping[str, Any], size: int
    ) -> TokenizerSpec:
        name = (settings.get("tokenizer_class") or "").removesuffix("Fast")
        if name not in ("MBartTokenizer", "MBart50Tokenizer"):
            listed = b"".join(text for file, text in files.items() if file.endswith(".json"))
            is_50 = MBART_TAGS[-1].encode() in listed or size == MBART50_SIZE
            name = "MBart50Tokenizer" if is_50 else "MBartTokenizer"
        spec = replace(
            _tagged(name, r"([a-z]{2})_[A-Z]{2}", settings),
            first_pieces=SPECIALS[:4],
            last_pieces=[*MBART_TAGS, "<mask>"],
            uses_json="tokenizer.json" in files,
        )
        if name == "MBart50Tokenizer":
            return spec
        return replace(
            spec,
            last_pieces=[*MBART_TAGS[:25], "<mask>"],
            source_prefix=(),
            source_suffix=[Slot.END, Slot.SOURCE_TAG],
            start=Slot.TARGET_TAG,
            target_prefix=(),
        )


def _tagged(class_name: str, pattern: str, settings: Mapping[str, Any]) -> TokenizerSpec:
    """fairseq's multilingual models have a tag on each side."""
    tag_is_last = bool(settings.get("legacy_behaviour"))
    return TokenizerSpec(
        class_name,
        SPECIALS,
        models=["sentencepiece.bpe.model"],
        source_prefix=[] if tag_is_last else [Slot.SOURCE_TAG],
        source_suffix=[Slot.END, Slot.SOURCE_TAG] if tag_is_last else [Slot.END],
        start=Slot.END,
        target_prefix=[Slot.TARGET_TAG],
        tag_pattern=pattern,
    )


def _layer(is_decoder: bool) -> dict[str, list[str]]:
    names = {
        "self_attention.norm": ["self_attn_layer_norm"],
        "self_attention.qkv": [f"self_attn.{part}_proj" for part in "qkv"],
        "self_attention.output": ["self_attn.out_proj"],
        "feed_forward.norm": ["final_layer_norm"],
        "feed_forward.expand": ["fc1"],
        "feed_forward.output": ["fc2"],
    }
    if is_decoder:
        names["cross_attention.norm"] = ["encoder_attn_layer_norm"]
        names["cross_attention.query"] = ["encoder_attn.q_proj"]
        names["cross_attention.key_value"] = [f"encoder_attn.{part}_proj" for part in "kv"]
        names["cross_attention.output"] = ["encoder_attn.out_proj"]
    return names


_MARIAN = FIXED | {"embedding_norm": False, "absolute": "sinusoids"}
_M2M100 = _MARIAN | {"norm": "pre", "absolute": "fairseq", "output_bias": False}
BART = Bart("bart", "BART", "BartForConditionalGeneration", FIXED)
MBART = MBart("mbart", "mBART", "MBartForConditionalGeneration", FIXED | {"norm": "pre"})
FAMILIES = (
    Marian("marian", "Marian (opus-mt)", "MarianMTModel", _MARIAN),
    M2M100("m2m_100", "M2M100, NLLB", "M2M100ForConditionalGeneration", _M2M100),
    MBART,
    BART,
)
