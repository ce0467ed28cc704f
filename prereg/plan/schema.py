"""The plan's JSON Schema: check values against it, and fill in its defaults."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from harness.errors import suggest_name
from harness.task_api.task import Task
from harness.tasks import TASKS, get_builtin_task
from prereg.plan.document import Document, KeyPath
from stats.catalog import STATISTICS

type Schema = Mapping[str, Any]

IMPORT = "import"
COMMAND = "command"
EXTERNAL_TASKS = (IMPORT, COMMAND)

_TYPES = {
    "object": "keys with values",
    "array": "a list",
    "string": "text",
    "number": "a number",
    "integer": "a whole number",
    "boolean": "true or false",
}


@cache
def load_base_schema() -> Schema:
    """Return the schema of the keys that do not depend on a task."""
    schema: Schema = json.loads(files("prereg.plan").joinpath("schema.json").read_bytes())
    # A default applies to one statistic only, so the schema of every test leaves it out.
    schema["$defs"]["test"]["properties"] |= {
        key: {keyword: value for keyword, value in rule.items() if keyword != "default"}
        for statistic in STATISTICS.values()
        for key, rule in statistic.parameters.items()
    }
    return schema


def build_run_schema(task: type[Task] | None, is_command: bool = False) -> Schema:
    """Return the schema of a run of `task`, or of an imported run if `task` is None."""
    definitions = load_base_schema()["$defs"]
    task_schema = {"properties": task.schema, "required": task.required} if task else {}
    if is_command:
        task_schema = definitions[COMMAND]
    parts: list[Any] = [
        definitions["run"],
        definitions["harness" if task else "imported"],
        task_schema,
    ]
    return {
        "type": "object",
        "properties": {k: v for part in parts for k, v in part.get("properties", {}).items()},
        "required": [key for part in parts for key in part.get("required", ())],
        "additionalProperties": False,
    }


def build_full_schema() -> Schema:
    """Return one schema that includes every built-in task, for an editor."""
    tasks = dict.fromkeys(EXTERNAL_TASKS) | {name: get_builtin_task(name) for name in TASKS}
    cases = [
        {
            "if": {"properties": {"task": {"const": name}}},
            "then": build_run_schema(task, name == COMMAND),
        }
        for name, task in tasks.items()
    ]
    definitions = load_base_schema()["$defs"]
    return {
        **load_base_schema(),
        "$defs": definitions | {"run": definitions["run"] | {"allOf": cases}},
    }


def validate_values(document: Document, key_path: KeyPath, values: Any, schema: Schema) -> Any:
    """Validate `values`, found at `key_path` of `document`, and return them with defaults.

    Raises:
        InputError: `values` do not match `schema`.
    """
    validator = Draft202012Validator({**schema, "$defs": load_base_schema()["$defs"]})
    # A misspelt key is also reported as a missing key, so report the unknown key first.
    errors = sorted(
        validator.iter_errors(values), key=lambda error: error.validator != "additionalProperties"
    )
    if errors:
        inner_path, message = _describe_error(errors[0])
        raise document.create_error((*key_path, *errors[0].absolute_path, *inner_path), message)
    return _fill_defaults(values, schema)


def _fill_defaults(value: Any, schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return value
    if "$ref" in schema:
        schema = load_base_schema()["$defs"][schema["$ref"].rpartition("/")[2]]
    if isinstance(value, list):
        return [_fill_defaults(element, schema.get("items")) for element in value]
    if not isinstance(value, dict):
        return value
    properties, additional = schema.get("properties", {}), schema.get("additionalProperties")
    defaults = {
        key: json.loads(json.dumps(subschema["default"]))
        for key, subschema in properties.items()
        if "default" in subschema and key not in value
    }
    return {
        k: _fill_defaults(v, properties.get(k, additional)) for k, v in (value | defaults).items()
    }


def _describe_error(error: ValidationError) -> tuple[KeyPath, str]:
    schema: Any = error.schema
    rule: Any = error.validator_value
    value: Any = error.instance
    actual = "nothing" if value is None else json.dumps(value, ensure_ascii=False)[:60]
    if error.validator == "additionalProperties":
        key = next(key for key in value if key not in schema["properties"])
        return (key,), f'unknown key "{key}". {suggest_name(key, schema["properties"])}'
    if error.validator == "required":
        return (), f'the key "{next(key for key in rule if key not in value)}" is missing. Add it.'
    if error.validator == "const":
        return (), f"expected the number {rule}, got {actual}."
    if error.validator == "enum":
        return (), f"{actual} is not allowed here. {suggest_name(value, rule)}"
    if error.validator == "type":
        expected = " or ".join(
            _TYPES.get(kind, kind) for kind in ([rule] if isinstance(rule, str) else rule)
        )
        return (), f"expected {expected}, got {actual}."
    if "description" in schema and error.validator in ("pattern", "oneOf", "anyOf"):
        return (), f"expected {schema['description']}, got {actual}."
    return (), error.message[:200] + "."
