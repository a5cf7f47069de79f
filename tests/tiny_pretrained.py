"""Tiny random classifiers, language models and sentence encoders, built offline."""

from pathlib import Path

import torch
from tokenizers import processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from tests.tiny import BOS, EOS, PAD, TOKENS, WINDOW, tiny_tokenizer

_SPECIAL = {"vocab_size": len(TOKENS), "bos_token_id": BOS, "eos_token_id": EOS}
_ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": WINDOW,
    "initializer_range": 0.3,  # at the library's own, every text gets the same output
    "pad_token_id": PAD,
}
_GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": WINDOW, "initializer_range": 0.3}
_SIZES = {
    "gpt2": _GPT2,
    "roberta": _ENCODER | {"max_position_embeddings": WINDOW + PAD + 1},
    "gemma2": _ENCODER | {"num_key_value_heads": 2, "head_dim": 8},
    "bart": {
        "d_model": 16,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
        "max_position_embeddings": WINDOW,
        "init_std": 0.3,
        "pad_token_id": PAD,
        "decoder_start_token_id": EOS,
    },
}


def save_classifier(folder, family="bert", seed=0, labels=("no", "yes"), **config):
    """One checkpoint. `config` overrides fields of its configuration."""
    config = {"id2label": dict(enumerate(labels))} | config
    return _save(folder, AutoModelForSequenceClassification, family, seed, config)


def save_classifier_run(folder, seeds=2, epochs=2, **options):
    """`folder`/seed0/epoch1, ... as `raybatch train` lays them out, each with its own weights."""
    for seed in range(seeds):
        for epoch in range(1, epochs + 1):
            path = Path(folder, f"seed{seed}", f"epoch{epoch}")
            save_classifier(path, seed=100 * seed + epoch, **options)
    return str(folder)


def save_language_model(folder, family="gpt2", seed=0, **config):
    return _save(folder, AutoModelForCausalLM, family, seed, config)


def save_sentence_encoder(folder, family="bert", seed=0, **config):
    return _save(folder, AutoModel, family, seed, config)


def _save(folder, auto_class, family, seed, config):
    settings = _SPECIAL | _SIZES.get(family, _ENCODER) | config
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        auto_class.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    _tokenizer(family).save_pretrained(folder)
    return str(folder)


def _tokenizer(family):
    """As the real ones: GPT-2's adds no token and has no padding, and BERT's gives segments."""
    tokenizer = tiny_tokenizer("$A")
    if family == "gpt2":
        tokenizer.pad_token = None
        return tokenizer
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )
    if family == "bert":
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = [
            "input_ids",
            "token_type_ids",
            "attention_mask",
        ]
    return tokenizer
