"""JSON Schema fragments for the settings of tasks."""

from collections.abc import Iterable
from typing import Any

type Schema = dict[str, Any]

NAME: Schema = {"$ref": "#/$defs/name"}
TEXT: Schema = {"type": "string", "minLength": 1}
LAYER: Schema = {"type": "integer", "minimum": 0}


def define_count(default: int | None = None, minimum: int = 1) -> Schema:
    """Return the schema of an integer from `minimum` to 100,000."""
    return _add_default({"type": "integer", "minimum": minimum, "maximum": 100_000}, default)


def define_positive(default: float) -> Schema:
    """Return the schema of a number above 0."""
    return {"type": "number", "exclusiveMinimum": 0, "default": default}


def define_text(default: str) -> Schema:
    """Return the schema of a non-empty string."""
    return _add_default(TEXT, default)


def define_list(items: Schema, default: Iterable[Any] | None = None) -> Schema:
    """Return the schema of a non-empty list of distinct `items`."""
    schema = {"type": "array", "items": items, "minItems": 1, "uniqueItems": True}
    return _add_default(schema, None if default is None else list(default))


def define_subset(names: Iterable[str], default: Iterable[str] | None = None) -> Schema:
    """Return the schema of a list drawn from `names`. Without `default`, it defaults to all."""
    return define_list({"enum": list(names)}, default or names)


def define_object(properties: Schema, default: Schema | None = None) -> Schema:
    """Return the schema of an object that may have only `properties`."""
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return _add_default(schema, default)


def define_fit(share: float) -> Schema:
    """Return the schema of the `fit` key, which by default fits on `share` of the clusters."""
    return {"$ref": "#/$defs/fit", "default": {"share": share}}


def _add_default(schema: Schema, default: Any) -> Schema:
    return schema if default is None else schema | {"default": default}
