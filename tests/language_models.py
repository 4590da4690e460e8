"""Tiny random language models in Hugging Face's format, and a table to test them on."""

import numpy as np
import pandas as pd
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

CORPUS = """You are an expert in data analysis. I will provide some features of a record, please
predict its class. Is the class no[0] or yes[1]? Features: The weight is 1.5 kg. The colour
is dark red, green, blue or unknown. Answer: 0123456789"""


def make_tokenizer(*, like_llama_2=False):
    """Train a byte-level tokenizer, like SmolLM2's, or one that prepends a token and a space."""
    if like_llama_2:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split("▁", "merged_with_next"),
                pre_tokenizers.Punctuation(),
                pre_tokenizers.Split("\n", "isolated"),
                pre_tokenizers.Digits(individual_digits=True),
            ]
        )
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
        alphabet = []
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Digits(individual_digits=True),
                pre_tokenizers.ByteLevel(add_prefix_space=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS, "\nFeatures:\nAnswer:"], trainer)
    return tokenizer


def write_language_model(directory, *, like_llama_2=False, **config_overrides):
    """Write a model. With `like_llama_2`, it is untied, sharded and stored in bfloat16."""
    # Imported here, because they take seconds and many tests need only the tokenizer.
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = make_tokenizer(like_llama_2=like_llama_2)
    config = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4 if like_llama_2 else 2,
        "tie_word_embeddings": not like_llama_2,
        "initializer_range": 0.15,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**config | config_overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            noise = 0.1 * torch.randn_like(parameter)
            # The norms' scales are initialized to 1, which would hide a wrong mapping.
            if parameter.ndim == 1:
                parameter += noise
    if like_llama_2:
        model.bfloat16().save_pretrained(directory, max_shard_size="20KB")
    else:
        model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def make_fruit_table(row_count=24, seed=0):
    """Return features and labels. The label is "yes" exactly if `colour` is "green"."""
    rng = np.random.default_rng(seed)
    colors = rng.permutation(np.resize(["dark red", "green", "blue"], row_count))
    x = pd.DataFrame({"weight": rng.uniform(1, 9, row_count).round(1), "colour": colors})
    return x, pd.Series(np.where(colors == "green", "yes", "no"), name="class")
