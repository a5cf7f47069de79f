"""Tiny random checkpoints, built offline, that load like any other."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

PAD, EOS, UNK, BOS = range(4)
WINDOW = 128
MERGES = [(" ", letter) for letter in string.ascii_lowercase] + [("h", "e"), ("i", "n")]
TOKENS = ["<pad>", "</s>", "<unk>", "<s>", *map(chr, range(128)), *map("".join, MERGES)]

T5 = {
    "d_model": 24,
    "d_kv": 8,
    "d_ff": 48,
    "num_heads": 3,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "decoder_start_token_id": PAD,
}
BART = {
    "d_model": 24,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": WINDOW,
    "bos_token_id": BOS,
    "decoder_start_token_id": EOS,
    "forced_eos_token_id": EOS,
}


def save_tiny(folder, family="t5", seed=0, **config):
    """Write a checkpoint and its tokenizer to `folder`, and return the folder as a string.

    `family` is a transformers model type; `config` overrides fields of its configuration. The
    model is 24 wide, reads 128 tokens, and ends its outputs at lengths that vary with the input.
    """
    is_t5 = family in ("t5", "mt5")
    shared = {"vocab_size": len(TOKENS), "pad_token_id": PAD, "eos_token_id": EOS}
    settings = shared | (T5 if is_t5 else BART) | config
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(family, **settings))
        _enliven(model, embedding_std=2.0 if family == "t5" else 0.5)
    model.save_pretrained(folder)
    tiny_tokenizer("$A </s>" if is_t5 else "<s> $A </s>").save_pretrained(folder)
    return str(folder)


def tiny_tokenizer(template="$A </s>"):
    """Keeps every ASCII text as it is; any other character becomes `<unk>`."""
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    backend = Tokenizer(models.BPE(vocabulary, MERGES, unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        bos_token="<s>",
        model_max_length=WINDOW,
    )


@torch.no_grad()
def _enliven(model, embedding_std):
    """With the library's own initial weights a model repeats one token, whatever its input."""
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.bernoulli_().mul_(2).sub_(1)  # signs, so that a token does not predict itself
        elif weight.ndim == 2 and "embed" not in name:
            weight.normal_(std=weight.shape[1] ** -0.5 * (0.4 if ".q.weight" in name else 1))
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.normal_(std=embedding_std)
    _favour_the_end(model.eval())


def _favour_the_end(model, rounds=4):
    """Turn the end token's weights until it is unlikely at first and likely some steps later."""
    head = model.get_output_embeddings().weight
    inputs = torch.randint(4, len(TOKENS), (24, 8))
    inputs[:, -1] = EOS
    outputs = model.generate(inputs, min_new_tokens=10, max_new_tokens=10)[:, :-1]
    for _ in range(rounds):  # the head is also the embedding table, so the states move with it
        result = model(input_ids=inputs, decoder_input_ids=outputs, output_hidden_states=True)
        states = result.decoder_hidden_states[-1]
        best = (states @ head[4:].T).amax(-1)
        wanted = (best * torch.linspace(0.1, 1.2, best.shape[1])).flatten()
        states = states.flatten(0, 1)
        ridge = states.T @ states + 10 * torch.eye(states.shape[1])
        head[EOS] = torch.linalg.solve(ridge, states.T @ wanted) * 1.1
