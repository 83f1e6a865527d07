"""A tiny T5 or BART, trained in transformers until it writes sentences that end."""

import sentencepiece
import tokenizers
import torch
import transformers
from release.record import lines_of

TASK = "translate English to German: "
STEPS, RATES = 700, {"t5": 0.03, "bart": 0.01}
T5 = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_heads": 2, "num_layers": 2}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
BART = {"d_model": 16, "max_position_embeddings": 96, "attention_dropout": 0.1}
for stack in ("encoder", "decoder"):
    BART |= {f"{stack}_layers": 2, f"{stack}_ffn_dim": 24, f"{stack}_attention_heads": 2}


def pretrain(family, folder):
    folder.mkdir()
    text = [
        TASK,
        *(line for lang in ("en", "de") for line in lines_of(lang, "train", "dev", "test")),
    ]
    if family == "t5":
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        options = {"vocab_size": 200, "hard_vocab_limit": False, "character_coverage": 1.0}
        options["normalization_rule_name"] = "identity"  # The usual rules take 240 kB.
        with (folder / "spiece.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(text), model_writer=file, minloglevel=2, **ids | options
            )
        tokenizer = transformers.T5Tokenizer.from_pretrained(folder, extra_ids=0)
        config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **T5)
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        trained.train_from_iterator(text, 440, special_tokens=specials, show_progress=False)
        trained.save_model(str(folder))
        tokenizer = transformers.BartTokenizer.from_pretrained(folder)
        config = transformers.BartConfig(vocab_size=len(tokenizer), init_std=0.1, **BART)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    sources = [TASK * (family == "t5") + line for line in lines_of("en", "train")]
    targets = lines_of("de", "train")
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATES[family] * min(step / 20, 2 - 2 * step / STEPS, 1)
        rows = torch.randint(len(sources), (24,))
        optimizer.zero_grad()
        model(**{name: values[rows] for name, values in batch.items()}).loss.backward()
        optimizer.step()
    if family == "bart":
        model.generation_config.forced_bos_token_id = tokenizer.bos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
