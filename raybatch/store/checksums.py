"""A checksum inside a JSON file, for damage that leaves it valid JSON."""

from collections.abc import Mapping
from typing import Any

from raybatch import files


def with_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    return {**content, "checksum": files.digest(content)}


def verified(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content, or ValueError. A file from before checksums passes."""
    content = dict(stored)
    if "checksum" in content and content.pop("checksum") != files.digest(content):
        raise ValueError("it does not match its checksum")
    return content
