"""Language codes, put where each kind of multilingual model expects them."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raybatch.errors import JobError
from raybatch.models.spec import EngineSpec


@dataclass(frozen=True)
class Target:
    """What makes a model write the target language."""

    prefix: str = ""  # of the input
    generation: Mapping[str, int] = field(default_factory=dict)


def choose(spec: EngineSpec, tokenizer: Any) -> Target:
    """Sets the source language on the tokenizer, which adds its code to each input."""
    codes = _codes(tokenizer) if hasattr(tokenizer, "src_lang") else {}
    if spec.source_language is not None:
        _look_up(spec.source_language, codes, "source_language", spec)
        tokenizer.src_lang = spec.source_language
    if spec.target_language is None:
        return Target()
    if prefixes := getattr(tokenizer, "supported_language_codes", None):  # Marian's, as >>deu<<
        named = {prefix.strip("<>"): prefix for prefix in prefixes}
        prefix = _look_up(spec.target_language.strip("<>"), named, "target_language", spec)
        return Target(prefix=f"{prefix} ")
    # The first mBART starts from the code. Its successors start from </s>, and write the code.
    starts = type(tokenizer).__name__ == "MBartTokenizer"
    setting = "decoder_start_token_id" if starts else "forced_bos_token_id"
    token = _look_up(spec.target_language, codes, "target_language", spec)
    if spec.generation.get(setting, token) != token:
        raise JobError(
            f"`model.target_language` and `generation.{setting}` name different tokens. "
            "Remove one of them."
        )
    return Target(generation={setting: token})


def _codes(tokenizer: Any) -> dict[str, int]:
    """NLLB keeps no list of its codes: they are its special tokens that have no other role."""
    others = set(tokenizer.all_special_tokens) - set(tokenizer.special_tokens_map.values())
    unlisted = {code: tokenizer.convert_tokens_to_ids(code) for code in others}
    return getattr(tokenizer, "lang_code_to_id", unlisted)


def _look_up(code: str, known: Mapping[str, Any], key: str, spec: EngineSpec) -> Any:
    if not known:
        raise JobError(
            f"{spec.model.location} has no codes for `model.{key}`. Remove that key, and if the "
            "model is told its languages in words, put them in `model.prompt`."
        )
    if code not in known:
        raise JobError(
            f"{spec.model.location} has no language `{code}` for `model.{key}`. "
            f"Did you mean `{_nearest(code, sorted(known))}`?"
        )
    return known[code]


def _nearest(code: str, known: list[str]) -> str:
    """Models spell a language as de, de_DE, deu or deu_Latn: the first letters say most."""

    def likeness(other: str) -> tuple[bool, float]:
        ours, theirs = code.lower(), other.lower()
        return ours[:2] == theirs[:2], difflib.SequenceMatcher(None, ours, theirs).ratio()

    return max(known, key=likeness)
