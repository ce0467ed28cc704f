"""The versions of the record format, and the decoder that reads each into today's types.

Every released version stays in these tables, and a release writes the highest one. Format 2 only
adds fields whose defaults mean what format 1 meant. It has a number of its own because an
earlier release would ignore those fields and give a wrong verdict.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import msgspec

from ledgers.canonical_json import decode_json
from ledgers.errors import RecordError


class Decoder(Protocol):
    """Reads the bytes of the file `name`, in one format version, as the type `kind`."""

    def __call__[T](self, content: bytes, kind: type[T], name: str) -> T: ...


def decode_with_defaults[T](content: bytes, kind: type[T], name: str) -> T:
    """Decode an earlier format, and set each field that it lacks to its default.

    msgspec leaves such a field unset and omits it when encoding, which would change digests.
    """
    document: Any = decode_json(content, kind, name)
    return msgspec.convert(asdict(document), kind)


JOURNAL_DECODERS: dict[int, Decoder] = {1: decode_with_defaults, 2: decode_json}
LOCK_DECODERS: dict[int, Decoder] = {1: decode_with_defaults, 2: decode_json}


@dataclass(frozen=True)
class _Header:
    format: int


def get_current_format(decoders: Mapping[int, Decoder]) -> int:
    """Return the version in `decoders` that this release writes."""
    return max(decoders)


def decode_versioned[T](
    decoders: Mapping[int, Decoder], content: bytes, kind: type[T], name: str
) -> T:
    """Decode `content`, the file `name`, as `kind` with the decoder for its `format` field.

    Raises:
        RecordError: the file is malformed, or its format is not in `decoders`.
    """
    version = decode_json(content, _Header, name).format
    if version not in decoders:
        raise RecordError(
            f"{name} has record format {version}, and this release reads formats 1 to "
            f"{get_current_format(decoders)}. Install a newer prereg-audit."
        )
    return decoders[version](content, kind, name)


def is_supported_version(version: str | None, current: str) -> bool:
    """Return whether `version`, from a lock's `methods`, is `current` or an earlier one."""
    return version in [str(number) for number in range(1, int(current) + 1)]
