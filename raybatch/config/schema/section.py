"""What all sections of a job file share: strict keys, shorthands and common types."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Share = Annotated[float, Field(ge=0, le=1)]


def unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0)
    return ValueError(f"unknown {kind} '{name}'; the nearest known one is '{nearest[0]}'")


class Section(BaseModel):
    model_config = ConfigDict(
        defer_build=True, frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    shorthand: ClassVar[str | None] = None  # the key that a bare value stands for

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if cls.shorthand and isinstance(given, str | list):
            return {cls.shorthand: given}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise unknown("key", str(key), cls.model_fields)
        return given
