"""From stored scores to the findings of `report.json`, and from those to a page and a terminal."""

from collections.abc import Mapping
from typing import Any

Report = Mapping[str, Any]  # what `report.json` holds, or a part of it
