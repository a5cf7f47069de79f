"""BERT's layers over a batch's tokens without its padding, on a CPU.

This is the one place where we call a model's layers ourselves. The modules are the model's own,
and give the same bits as in its `forward`. With all-MiniLM-L6-v2 in int8, that `forward` takes
1.16 times as long, and 1.06 times if its attention function leaves out the padding.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from raybatch.decoding import attention
from raybatch.models import kernels

_ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "camembert")


def can_run(model: Any) -> bool:
    """Only transformers' own code is loaded with our attention."""
    config = model.config
    return (
        config.model_type in _ARCHITECTURES
        and config._attn_implementation == attention.IMPLEMENTATION
        and config.hidden_size // config.num_attention_heads % 16 == 0
        and kernels.can_take(model.get_input_embeddings().weight)
    )


def last_states(model: Any, ids: Tensor, is_token: Tensor) -> Tensor:
    """[rows, positions, width], with zeros for the padding on the right."""
    embedded = model.embeddings(input_ids=ids)
    states, starts = embedded[is_token], pad(is_token.sum(1).cumsum(0), (1, 0))
    for layer in model.encoder.layer:
        heads, inner = layer.attention.self, layer.intermediate
        projected = heads.query(states), heads.key(states), heads.value(states)
        attended = kernels.attend_unpadded(
            *projected, starts, heads.num_attention_heads, heads.scaling
        )
        states = _add_and_norm(layer.attention.output, attended, states)
        states = _add_and_norm(layer.output, inner(states), states)
    embedded.zero_()[is_token] = states
    return embedded


def _add_and_norm(output: Any, states: Tensor, residual: Tensor) -> Tensor:
    return output.LayerNorm(output.dense(states).add_(residual))
