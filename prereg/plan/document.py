"""Parse prereg.yaml into plain values with line numbers. Nothing in it is evaluated."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from harness.errors import InputError
from prereg.study.locks import to_tuple

type KeyPath = tuple[str | int, ...]

PLAN = "prereg.yaml"
MAX_BYTES = 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
# YAML would read 007 and 1_0 as 7 and 10, and so merge ids and levels that differ.
_NUMBER_LIKE_TEXT = re.compile(r"[+-]?0[\dxob].*|.*_.*")


class LocatedError(InputError):
    """An error whose message already has its line number."""


@dataclass
class Document:
    """A plan's `values`, and the line number of each key path."""

    directory: Path
    values: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def create_error(self, key_path: KeyPath, message: str) -> LocatedError:
        """Return an error that prefixes `message` with the line number and `key_path`."""
        located_path = next(
            key_path[:n] for n in range(len(key_path), -1, -1) if key_path[:n] in self.lines
        )
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path)
        suffix = f" ({path.removeprefix('.')})" if key_path else ""
        return LocatedError(f"{PLAN}, line {self.lines[located_path]}{suffix}: {message}")

    @contextmanager
    def locate_errors(self, *key_path: str | int) -> Iterator[None]:
        """Add `key_path` to any InputError in the block that has no location yet."""
        try:
            yield
        except LocatedError:
            raise
        except InputError as error:
            raise self.create_error(key_path, str(error)) from None


def read_document(directory: Path) -> Document:
    """Read the plan in `directory`.

    Raises:
        InputError: the file is absent, empty, malformed, or larger than a limit.
    """
    path = directory / PLAN
    if not path.is_file():
        raise InputError(f"{path} does not exist. Start a study with `prereg init`.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{PLAN} is larger than the limit of {MAX_BYTES:,} bytes.")
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(path.read_bytes())
    except YAMLError as error:
        raise InputError(_describe_syntax_error(error)) from None
    except RecursionError:
        raise InputError(f"{PLAN} nests deeper than the limit of {MAX_DEPTH}.") from None
    if root is None:
        raise InputError(f"{PLAN} is empty. Start from a template with `prereg init`.")
    document = Document(directory, lines={(): 1})
    document.values = _Converter(document, yaml).convert(root, ())
    return document


@dataclass
class _Converter:
    document: Document
    yaml: YAML
    count: int = 0

    def convert(self, node: Node, key_path: KeyPath) -> Any:
        self.count += 1
        self.document.lines.setdefault(key_path, node.start_mark.line + 1)
        if self.count > MAX_VALUES or len(key_path) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values, or {MAX_DEPTH} levels of nesting"
            raise self.document.create_error(
                key_path[:1], f"with its aliases, the plan exceeds {limits}."
            )
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, key_path)
        if isinstance(node, ScalarNode):
            return self._convert_scalar(node, key_path)
        return [self.convert(child, (*key_path, index)) for index, child in enumerate(node.value)]

    def _convert_mapping(self, node: MappingNode, key_path: KeyPath) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, ScalarNode):
                raise self.document.create_error(key_path, "a key is not text. Quote it.")
            self.document.lines[*key_path, key.value] = key.start_mark.line + 1
            if key.value in explicit:
                raise self.document.create_error((*key_path, key.value), "duplicate key. Keep one.")
            value = self.convert(child, (*key_path, key.value))
            if key.tag == _TAG + "merge" and all(isinstance(v, dict) for v in to_tuple(value)):
                for source in to_tuple(value):
                    merged = source | merged
            else:
                explicit[key.value] = value
        return merged | explicit

    def _convert_scalar(self, node: ScalarNode, key_path: KeyPath) -> Any:
        kind = str(node.tag).removeprefix(_TAG)
        if kind in ("int", "float") and _NUMBER_LIKE_TEXT.fullmatch(node.value):
            return node.value
        if kind in ("str", "timestamp", "value", "merge"):
            # JSON encodes a character above U+FFFF as a surrogate pair.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        try:
            value = self.yaml.constructor.construct_object(node)
        except YAMLError, ValueError, KeyError, IndexError:
            value = ...
        if not isinstance(value, int | float | None):
            raise self.document.create_error(
                key_path, f"the tag {node.tag} is not allowed in a plan."
            )
        if value is not None and not (abs(value) < 2**53 and math.isfinite(value)):
            raise self.document.create_error(
                key_path, "a number must lie within 2^53. Quote it if it is text."
            )
        return value


def _describe_syntax_error(error: YAMLError) -> str:
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
    if mark is None:
        return f"{PLAN} is not UTF-8 text: {str(error).splitlines()[0]}. Save it as UTF-8."
    return f"{PLAN}, line {mark.line + 1}: {problem}. Check indentation, brackets and quotes."
