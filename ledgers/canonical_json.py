"""Canonical JSON (RFC 8785) and its SHA-256, so that equal content has one digest."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import rfc8785

from ledgers.errors import RecordError


@lru_cache(maxsize=4096)
def _encode_float(text: str) -> msgspec.Raw:
    return msgspec.Raw(rfc8785.dumps(float(text)))


_FLOAT_DECODER = msgspec.json.Decoder(float_hook=_encode_float)
_FOUR_BYTE_PREFIX = 0xF0


def hash_bytes(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path` in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def encode_canonical_json(value: Any) -> bytes:
    """Return `value` as canonical JSON."""
    content = msgspec.json.encode(value)
    # RFC 8785 sorts keys by UTF-16 code unit, which differs from code point order above U+FFFF.
    if not content.isascii() and max(content) >= _FOUR_BYTE_PREFIX:
        return rfc8785.dumps(msgspec.json.decode(content))
    # Otherwise msgspec differs only in how it writes floats, and is much faster.
    return msgspec.json.encode(_FLOAT_DECODER.decode(content), order="sorted")


def compute_digest(value: Any) -> str:
    """Return the SHA-256 of `value` as canonical JSON."""
    return hash_bytes(encode_canonical_json(value))


def decode_json[T](content: bytes, kind: type[T], name: str) -> T:
    """Parse `content`, the JSON file `name`, as the type `kind`.

    Raises:
        RecordError: if `content` is not JSON of that type.
    """
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise RecordError(f"{name} is malformed: {error}.") from None
