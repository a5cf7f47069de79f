"""The architectures that raybatch knows, by transformers' names. This needs no torch."""

from collections.abc import Mapping
from typing import Any

# Those of the fast search, each with the dropout rates that its layers read.
SEQ2SEQ = {
    **dict.fromkeys(("t5", "mt5"), ("dropout_rate",)),
    **dict.fromkeys(
        ("bart", "mbart", "marian", "pegasus", "m2m_100"),
        ("dropout", "attention_dropout", "activation_dropout"),
    ),
}
DECODER_ONLY = {
    "gpt2": ("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    "gpt_neox": ("attention_dropout", "hidden_dropout"),
    "phi3": ("attention_dropout", "resid_pdrop"),
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "gemma", "gemma3_text"),
        ("attention_dropout",),
    ),
}
# These attend as the encoder of a sequence-to-sequence model does, so our function can do it.
LIKE_BERT = ("bert", "roberta", "distilbert", "xlm-roberta", "camembert", "electra", "albert")
ENCODERS = (*LIKE_BERT, "mpnet", "deberta-v2", "modernbert")
KNOWN = {*SEQ2SEQ, *DECODER_ONLY, *ENCODERS}


def is_like_bert(config: Any) -> bool:
    return config.model_type in LIKE_BERT and not getattr(config, "is_decoder", False)


def has_fast_search(config: Mapping[str, Any], *, trust_remote_code: bool) -> bool:
    """Whether raybatch's own search can decode with the model that has this config.json."""
    name = config.get("model_type")
    listed = SEQ2SEQ if config.get("is_encoder_decoder", name in SEQ2SEQ) else DECODER_ONLY
    runs_its_code = trust_remote_code and "AutoModel" in str(config.get("auto_map"))
    return name in listed and not (runs_its_code or config.get("final_logit_softcapping"))
