"""Serialization of results as strict JSON."""

import json
import math
from typing import Any


def format_json(document: Any) -> str:
    """Format a document as indented JSON, after `to_json_value`."""
    return json.dumps(to_json_value(document), indent=2, allow_nan=False, default=str)


def to_json_value(value: Any) -> Any:
    """Convert to built-in types: NaN and infinity to None, and a DataFrame to a list of rows."""
    if hasattr(value, "columns"):
        value = value.to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
