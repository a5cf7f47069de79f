"""The job file's JSON Schema: pydantic's, widened to all that the loader accepts."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from raybatch.config.schema import Job, Section
from raybatch.scores import SCORES
from tools import docstrings

Schema = dict[str, Any]

# The loader leaves a scalar as text, and its key decides the type. An editor's parser types it.
_NAME = {"type": ["string", "number", "boolean"]}
_INTEGER = {"type": "string", "pattern": r"^\+?[0-9_]+(\.0*)?$"}
_NUMBER = {"type": "string", "pattern": r"^[-+]?[0-9_]*\.?[0-9_]*([eE][-+]?[0-9]+)?$"}
_BOOLEAN = {
    "type": ["string", "integer"],
    "minimum": 0,
    "maximum": 1,
    "pattern": "^([01TtFfYyNn]|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|"
    "[Tt]rue|TRUE|[Ff]alse|FALSE)$",
}
_SCORES, _FLAG_SCORES = {"enum": [*SCORES, "all"]}, {"enum": [*SCORES, None]}


def _one_or_many(item: Schema, **limits: int) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item, **limits}]}


class _AsLoaded(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | _NAME

    def int_schema(self, schema: Any) -> Schema:
        return {"anyOf": [super().int_schema(schema), _INTEGER]}

    def float_schema(self, schema: Any) -> Schema:
        return {"anyOf": [super().float_schema(schema), _NUMBER]}

    def bool_schema(self, schema: Any) -> Schema:
        return {"anyOf": [super().bool_schema(schema), _BOOLEAN]}

    def function_before_schema(self, schema: Any) -> Schema:
        """`Texts` takes one text for a list of one."""
        made = super().function_before_schema(schema)
        return {"anyOf": [made["items"], made]} if made.get("type") == "array" else made

    def function_plain_schema(self, schema: Any) -> Schema:
        """`keep` takes names, and mappings of a new name to a column."""
        renamed = {"type": "object", "additionalProperties": {"anyOf": [_NAME, {"type": "null"}]}}
        return _one_or_many({"anyOf": [_NAME, renamed]})

    def model_schema(self, schema: Any) -> Schema:
        made, cls = super().model_schema(schema), schema["cls"]
        keys = made["properties"]
        keys.pop("table", None)  # it is refused in a file
        if cls is Job:
            keys["scores"] = _one_or_many({"anyOf": [_SCORES, _NAME]}, minItems=1)
        if "score" in keys:
            keys["score"] = {"anyOf": [_FLAG_SCORES, _NAME]}
        for name, key in keys.items():
            key["description"] = docstrings.of_fields(cls)[name]
            key["examples"] = cls.model_fields[name].examples
            if "$ref" in key or key.get("default") is None:
                key.pop("default", None)
        made.pop("description", None)
        if not issubclass(cls, Section):
            return made
        made["additionalProperties"] = False
        return {"anyOf": [made, keys[cls.shorthand]]} if cls.shorthand else made


def job_schema() -> Schema:
    """It checks each key alone. The rules between keys are left to `raybatch plan`."""
    made = Job.model_json_schema(schema_generator=_AsLoaded)
    # Only a job's own scores, or a detector's, can have other names.
    flag = {"properties": {"score": _FLAG_SCORES}}
    made["if"] = {"anyOf": [{"required": ["custom_scores"]}, {"required": ["detector"]}]}
    made["else"] = {"properties": {"scores": _one_or_many(_SCORES), "flag": flag}}
    return {"$schema": _AsLoaded.schema_dialect} | made | {"title": "A raybatch job"}
