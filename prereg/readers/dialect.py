"""The options that resolve an ambiguous file, and the errors for an unreadable one."""

import codecs
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from harness.errors import InputError


@dataclass(frozen=True)
class Dialect:
    """The options of one file.

    Attributes:
        encoding: The text encoding.
        delimiter: The column separator. With None, it is the one under which the columns appear.
        decimal: The decimal mark, "." or ",".
        rows_at: The dotted path of the rows in a JSON file, or the sheet's name in a workbook.

    Raises:
        InputError: An option has an unsupported value.
    """

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str = "."
    rows_at: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError, ValueError:
            raise InputError(
                f'"{self.encoding}" is not an encoding. Expected one such as utf-8, cp1252 or '
                "utf-16."
            ) from None
        if self.delimiter in ("tab", r"\t"):  # A tab is hard to type in a shell.
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter not in (None, *",;\t|: "):
            raise InputError(
                f'"{self.delimiter}" is not a delimiter. Expected "," ";" "|" ":" " " or "tab".'
            )
        if self.decimal not in (".", ","):
            raise InputError(f'"{self.decimal}" is not a decimal mark. Expected "." or ",".')

    @property
    def codec(self) -> str:
        """The name of the codec that decodes `encoding` and drops a UTF-8 byte-order mark."""
        return "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding


def format_option(name: str, value: str) -> str:
    """Format the option `name` with `value`, both for the command line and for the plan."""
    return f'--{name.replace("_", "-")} "{value}" (for items, {name}: "{value}" in the plan)'


def create_encoding_error(name: str) -> InputError:
    """Return the error for the file `name`, whose bytes are invalid in the configured encoding."""
    return InputError(
        f"{name} is not valid text in the configured encoding. Save it as UTF-8, or pass "
        f'{format_option("encoding", "cp1252")} for Excel\'s CSV, or "utf-16" for Unicode text.'
    )


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert file system, decompression and Arrow errors on the file `name` to `InputError`."""
    try:
        yield
    except UnicodeError:
        raise create_encoding_error(name) from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".\n")
        raise InputError(f"{name} cannot be read: {cause}. Check the path and the file.") from None
