"""Loading a checkpoint with the attention and the network of its kind."""

import torch
from transformers import PreTrainedModel

from raybatch.decoding import attention, causal_attention
from raybatch.decoding.decoder_only import DecoderOnly
from raybatch.decoding.network import Network
from raybatch.decoding.seq2seq import Seq2Seq
from raybatch.models import checkpoint, families
from raybatch.models.families import Kind
from raybatch.models.spec import Weights

NETWORKS = {Kind.SEQ2SEQ: Seq2Seq, Kind.DECODER_ONLY: DecoderOnly, Kind.ENCODER_ONLY: Network}
_ATTENTION = {
    Kind.SEQ2SEQ: {"attn_implementation": attention.IMPLEMENTATION},
    Kind.DECODER_ONLY: {"attn_implementation": causal_attention.IMPLEMENTATION},
}


def load_model(weights: Weights, dtype: torch.dtype) -> PreTrainedModel:
    config = checkpoint.read_config(weights)
    family = families.identify(config, weights)
    is_like_bert = config.model_type in families.LIKE_BERT and not (
        family.plain or getattr(config, "is_decoder", False)
    )
    options = _ATTENTION.get(Kind.SEQ2SEQ if is_like_bert else family.kind, {})
    return checkpoint.read_model(weights, dtype, family.loader, **options)
