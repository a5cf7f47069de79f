"""Tiny LoRA adapters, as PEFT saves them, and the models that PEFT itself makes of them."""

import warnings

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer


def save_adapter(folder, model, seed=0, **config):
    """Adapt `model` with random weights, save the adapter, and return PEFT's own model."""
    config = {"r": 3, "lora_alpha": 6, "lora_dropout": 0.1, "target_modules": "all-linear"} | config
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        adapted = get_peft_model(model, LoraConfig(**config)).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:  # B starts at 0, and a saved module as the base's
                parameter += 0.1 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.requires_grad_(False)


def save_merged(folder, adapted, base):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted.merge_and_unload().save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return str(folder)
