"""A file to be read, with the decompression and decoding that all formats share."""

import gzip
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from prereg.readers import limits
from prereg.readers.dialect import Dialect
from prereg.readers.json_objects import JsonObject, parse_json, require_object

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BLOCK_CHARACTERS = 4 << 20


@dataclass(frozen=True)
class InputFile:
    """A path with its options. Parsed JSON is cached, so that each format can inspect it.

    Attributes:
        name: The file's name in messages.
        expected_columns: The column names in the plan. They identify the header row.
        allows_incomplete: Whether an unfinished log yields the rows that it has.
    """

    path: Path
    name: str
    dialect: Dialect = field(default_factory=Dialect)
    expected_columns: tuple[str, ...] = ()
    allows_incomplete: bool = False

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    @property
    def uncompressed_path(self) -> Path:
        """`path` without a .gz suffix."""
        return self.path.with_suffix("") if self.is_compressed else self.path

    @property
    def suffix(self) -> str:
        """The lowercase suffix that names the format, such as ".csv" for "r.CSV.gz"."""
        return self.uncompressed_path.suffix.lower()

    def open_text(self, newline: str | None = None) -> TextIO:
        """Open the decompressed text. `newline` is as in `open`."""
        if self.is_compressed:
            return gzip.open(self.path, "rt", encoding=self.dialect.codec, newline=newline)
        return self.path.open(encoding=self.dialect.codec, newline=newline)

    def iter_blocks(self, newline: str | None = None, skipped_line_count: int = 0) -> Iterator[str]:
        """Yield the text after `skipped_line_count` lines, in blocks of complete lines.

        Raises:
            InputError: A line exceeds `limits.ROW_BYTES`.
        """
        with self.open_text(newline) as stream:
            for _ in range(skipped_line_count):
                self._read_line(stream)
            while block := stream.read(min(BLOCK_CHARACTERS, limits.ROW_BYTES)):
                yield block + self._read_line(stream)

    def iter_lines(self, newline: str | None = None) -> Iterator[str]:
        """Yield each line.

        Raises:
            InputError: A line exceeds `limits.ROW_BYTES`.
        """
        with self.open_text(newline) as stream:
            while line := self._read_line(stream):
                yield line

    def iter_objects(self) -> Iterator[tuple[int, JsonObject]]:
        """Yield each object of a JSON Lines file with its line number."""
        lines = self.iter_lines()
        if self.allows_incomplete:  # A killed writer can leave a truncated last line.
            lines = (line for line in lines if line.endswith("\n") or _is_valid_json(line))
        return parse_json_lines(lines, self.name)

    @cached_property
    def is_json_lines(self) -> bool:
        """Whether the file has one JSON object on each line. The content overrides the suffix.

        Some data sets, such as ConflictQA, are published as JSON Lines with the suffix .json.
        """
        if self.suffix not in JSON_SUFFIXES:
            return False
        with self.open_text() as stream:
            first_line = stream.readline(limits.ROW_BYTES).strip()
            next_character = stream.read(1)
        if self.suffix == ".json":
            return first_line[:1] == next_character == "{" and first_line.endswith("}")
        return not first_line.startswith("[") and self.dialect.rows_at is None

    @cached_property
    def first_object(self) -> JsonObject:
        """The first row of a JSON Lines file. It is empty for any other file."""
        return next(self.iter_objects(), (0, {}))[1] if self.is_json_lines else {}

    @cached_property
    def document(self) -> Any:
        """The content of a file that is one JSON document. It is None for any other file."""
        if self.suffix not in JSON_SUFFIXES or self.is_json_lines:
            return None
        limits.check_in_memory_size(self.path.stat().st_size, self.name)
        text = io.StringIO()
        with self.open_text() as stream:
            while block := stream.read(BLOCK_CHARACTERS):
                text.write(block)
                limits.check_in_memory_size(text.tell(), self.name)
        return parse_json(text.getvalue(), self.name)

    def has_keys(self, *keys: str) -> bool:
        """Return whether `document` is an object with all of `keys`."""
        return isinstance(self.document, dict) and self.document.keys() >= set(keys)

    def _read_line(self, stream: TextIO) -> str:
        line = stream.readline(limits.ROW_BYTES)
        if len(line) == limits.ROW_BYTES:
            raise limits.create_row_size_error(self.name)
        return line


def parse_json_lines(
    lines: Iterator[str], name: str, start_number: int = 1
) -> Iterator[tuple[int, JsonObject]]:
    """Yield the object on each non-blank line of `lines`, numbered from `start_number`."""
    for number, line in enumerate(lines, start=start_number):
        if line.strip():
            location = f"{name}, line {number}"
            yield number, require_object(parse_json(line.rstrip(), location), location)


def _is_valid_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError, RecursionError:
        return False
    return True
