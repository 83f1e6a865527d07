"""Small random decoder-only models of each family, saved by transformers with a real tokenizer."""

import json

import tokenizers
import torch
import transformers
from pretrained_models import CORPUS, STEPS

PROMPT = "{source_lang}: {source}\n{target_lang}:"
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SHAPE = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SHAPE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {"sliding_window": 6, "query_pre_attn_scalar": 20}
GEMMA3 = GEMMA | {"sliding_window_pattern": 3, "rope_local_base_freq": 100.0, "head_dim": 256}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
LAYER_TYPES = ["full_attention", "sliding_attention", "sliding_attention"]
# The model_type, and its settings in the keys of transformers 4.
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_theta": 500.0}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "llama_linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "llama_dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 16}),
    "ministral": ("mistral", {"sliding_window": 7, "layer_types": LAYER_TYPES}),
    "mistral_whole": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", WINDOWED),
    "qwen2_yarn": ("qwen2", {"rope_scaling": YARN, "sliding_window": 5}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_theta": 1e6}),
    "qwen3_yarn": ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3_wrapped": ("gemma3", GEMMA3),
    "hunyuan": (
        "hunyuan_v1_dense",
        {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
    ),
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
VISION |= {"num_attention_heads": 1, "patch_size": 4}


def save_language_model(name, folder, dtype=torch.float32, **saving):
    """Returns the model in fp32, and its tokenizer."""
    tokenizer = _tokenizer()
    tokenizer.save_pretrained(folder)
    stated = json.loads(json.dumps(old_config(name)))  # transformers changes it in place.
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**stated)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # A new model has zero biases and unit norms, which would hide a mistake.
    for key, weight in model.state_dict().items():
        weight.normal_(float("norm" in key and "gemma" not in name), 0.2)
    model.to(dtype).save_pretrained(folder, **saving)
    return load_language_model(folder), tokenizer


def load_language_model(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def old_config(name):
    kind, settings = MODELS[name]
    text = SHAPE | {"vocab_size": 336} | settings
    if kind == "gemma3":
        text = {"text_config": text, "vision_config": VISION, "mm_tokens_per_image": 4}
    return {"model_type": kind, **text}


def generate(model, tokenizer, line, steps=STEPS):
    """The greedy translation after PROMPT, which ends at a line break."""
    inputs = tokenizer(f"English: {line}\nGerman:", return_tensors="pt")
    breaks = [row for row in range(len(tokenizer)) if {*tokenizer.decode([row])} & {*"\n\r"}]
    ids = model.generate(
        **inputs, max_new_tokens=steps, min_new_tokens=1, eos_token_id=[2, *breaks], do_sample=False
    )
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def _tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    specials = ["<pad>", "<s>", "</s>", "<|turn|>"]
    trained.train_from_iterator(CORPUS * 2, 330, special_tokens=specials, show_progress=False)
    trained.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    named = dict(zip(["pad_token", "bos_token", "eos_token"], specials, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        chat_template=CHAT,
        **named,
    )
