"""What the engine knows of each architecture: how it runs, and how far it reads."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto as auto

from raybatch.errors import JobError
from raybatch.models.spec import EngineSpec, Weights

_NO_LIMIT = 1_000_000  # a tokenizer that knows no limit reports a huge one
_DEFAULT_WINDOW = 512  # T5 has no limit of its own, and was trained on inputs of this length
_LONGEST_DEFAULT = 4096  # one stray row would otherwise cost a long-context model hours
_OUTPUT_ROOM = 256

# The families that decode, each with the dropout rates that its layers read.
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

_POSITION_KEYS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")
# These number their positions from after the padding token's id.
_AFTER_PADDING = (
    *("roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text", "esm"),
    *("xlm-roberta-xl", "roberta-prelayernorm", "ibert", "luke", "xmod"),
)
_NO_TEXT_HEAD = ("Classification", "QuestionAnswering", "EncoderModel")
_OWN_CODE_LOADERS = ("AutoModel", "AutoModelForMaskedLM", "AutoModelForCausalLM")


class Kind(StrEnum):
    SEQ2SEQ = "sequence-to-sequence"
    DECODER_ONLY = "decoder-only"
    ENCODER_ONLY = "encoder-only"  # also any model of which the engine can run only that side


@dataclass(frozen=True)
class Family:
    kind: Kind
    loader: Any  # the one of transformers' auto classes that loads it
    plain: bool = False  # unknown to us, so its rows are not padded, nor its layers replaced
    dropout: bool = False  # whether any of its rates is above 0
    why_no_text: str = ""  # why it does not decode, to follow the model's name


def identify(config: PreTrainedConfig, weights: Weights) -> Family:
    """Raises JobError for a model that the engine cannot run at all."""
    name = config.model_type
    if weights.trust_remote_code and (own := _own_code_loader(config)):
        cause = "runs its own code, as `trust_remote_code` allows, and that code only encodes here"
        return Family(Kind.ENCODER_ONLY, own, plain=True, why_no_text=cause)
    if not _reads_text(config):
        raise JobError(
            f"{weights.location} has the architecture {name!r}, which is not supported. "
            "Use a model that reads only text, with one vocabulary, such as BERT, T5 or Llama."
        )
    rates = (SEQ2SEQ | DECODER_ONLY).get(name)
    if cause := _why_no_text(config):
        encodes = name in auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
        loader = transformers.AutoModelForTextEncoding if encodes else transformers.AutoModel
        plain = rates is None and name not in ENCODERS
        return Family(Kind.ENCODER_ONLY, loader, plain=plain, why_no_text=cause)
    dropout = any(getattr(config, rate) for rate in rates or ())
    if name in SEQ2SEQ:
        return Family(Kind.SEQ2SEQ, transformers.AutoModelForSeq2SeqLM, dropout=dropout)
    return Family(Kind.DECODER_ONLY, transformers.AutoModelForCausalLM, dropout=dropout)


def check_precision(spec: EngineSpec, config: PreTrainedConfig, *, is_known: bool) -> None:
    if spec.precision == "int8" and not is_known:
        raise JobError(
            f"{spec.model.location} has the architecture {config.model_type!r}, whose layers "
            "raybatch cannot replace, so it cannot run at `precision: int8`. Use another precision."
        )


def positions(config: PreTrainedConfig) -> int:
    """The most tokens that a sequence may have."""
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":
        # Past this, the longest row of a batch would change the frequencies of all.
        return rotary["original_max_position_embeddings"]
    count = next(filter(None, (getattr(config, key, 0) for key in _POSITION_KEYS)), 0)
    if config.model_type in _AFTER_PADDING:
        count -= config.pad_token_id + 1
    return count if count > 0 else _NO_LIMIT


def window(
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    asked: int | None,
    *,
    continues: bool = False,
) -> int:
    """The most tokens that an input may have.

    A model that `continues` its input keeps room for the output. That room is fixed, so that an
    input's states do not depend on the generation settings, nor on whether the job decodes.
    """
    limit = positions(config)
    if asked is None:
        room = min(_OUTPUT_ROOM, limit // 2) if continues else 0
        if min(tokenizer.model_max_length, limit) >= _NO_LIMIT:
            return _DEFAULT_WINDOW
        return min(tokenizer.model_max_length, limit - room, _LONGEST_DEFAULT)
    if asked > limit:
        raise JobError(
            f"`max_input_tokens` is {asked}, but {config.name_or_path} reads at most {limit} "
            "tokens. Lower it."
        )
    return asked


def _own_code_loader(config: PreTrainedConfig) -> Any:
    offered = getattr(config, "auto_map", {}) if hasattr(config, "vocab_size") else {}
    return next((getattr(transformers, n) for n in _OWN_CODE_LOADERS if n in offered), None)


def _reads_text(config: PreTrainedConfig) -> bool:
    known = {*auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    if not config.is_encoder_decoder:  # else Whisper would pass as a language model
        known |= {*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
        known |= {*auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES}
    return config.model_type in known and hasattr(config, "vocab_size")


def _why_no_text(config: PreTrainedConfig) -> str:
    name, saved_as = config.model_type, (config.architectures or [""])[0]
    if name in ENCODERS:
        return f"is an encoder ({name!r}), which writes no text"
    if name not in SEQ2SEQ | DECODER_ONLY:
        return f"has the architecture {name!r}, which raybatch cannot decode with"
    bare = saved_as.endswith("Model") and "Head" not in saved_as
    if saved_as.endswith(_NO_TEXT_HEAD) or (bare and not config.tie_word_embeddings):
        return f"was saved as a {saved_as}, which has no head that writes text"
    if getattr(config, "use_bidirectional_attention", 0) or not getattr(config, "is_causal", 1):
        return "attends in both directions, so it writes no text"
    if getattr(config, "final_logit_softcapping", None):
        return "caps its logits (`final_logit_softcapping`), which raybatch cannot decode with"
    return ""
