"""Loading a checkpoint with the attention and the network of its kind."""

from typing import Any

import torch
from transformers import PreTrainedModel

from raybatch.decoding import attention, causal_attention
from raybatch.decoding.decoder_only import DecoderOnly
from raybatch.decoding.fallback import Fallback
from raybatch.decoding.network import Network
from raybatch.decoding.seq2seq import Seq2Seq
from raybatch.models import checkpoint, families
from raybatch.models.architectures import is_like_bert
from raybatch.models.families import Family, Kind
from raybatch.models.spec import Weights

_NETWORKS = {Kind.SEQ2SEQ: Seq2Seq, Kind.DECODER_ONLY: DecoderOnly, Kind.ENCODER_ONLY: Network}
_ATTENTION = {
    Kind.SEQ2SEQ: {"attn_implementation": attention.IMPLEMENTATION},
    Kind.DECODER_ONLY: {"attn_implementation": causal_attention.IMPLEMENTATION},
}


def network_class(family: Family) -> type[Network]:
    return Fallback if family.falls_back else _NETWORKS[family.kind]


def load_model(
    weights: Weights, dtype: torch.dtype, family: Family | None = None
) -> PreTrainedModel:
    config = checkpoint.read_config(weights)
    family = family or families.identify(config, weights)
    kind = Kind.SEQ2SEQ if is_like_bert(config) else family.kind
    options: dict[str, Any] = {} if family.plain else _ATTENTION.get(kind, {})
    if config.model_type == "gemma3n" and not weights.base:
        options = {"config": config.get_text_config()}  # its vision tower would need timm
    return checkpoint.read_model(weights, dtype, family.loader, **options)
