"""Read a record's files from a directory or a zip archive. Both are untrusted input."""

import io
import os
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Protocol

from ledgers.errors import RecordError

MAX_FILES = 1_000_000
MAX_FILE_BYTES = 2**32
MAX_EXPANSION = 100
ARCHIVED_RECORD = "record/"


class Storage(Protocol):
    """Read-only access to the files of a record."""

    def list_sizes(self) -> dict[str, int]:
        """Return the size of every file except dotfiles, by its path inside the record."""

    def open(self, name: str) -> io.BufferedIOBase | IO[bytes]: ...

    def read_sidecar(self, name: str) -> bytes | None:
        """Return the file `name` that is next to the record directory, or None."""


class DirectoryStorage:
    """The record in the directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def list_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        directories = [""] if self.root.is_dir() else []
        while directories:
            directory = directories.pop()
            for child in os.scandir(self.root / directory):
                name = directory + child.name
                if child.name.startswith("."):
                    continue
                if child.is_dir(follow_symlinks=False):
                    directories.append(name + "/")
                elif child.is_file(follow_symlinks=False):
                    sizes[name] = child.stat().st_size
                else:
                    raise RecordError(f"{name} is a link or a device, expected a regular file.")
            _check_file_count(len(sizes))
        return sizes

    def open(self, name: str) -> IO[bytes]:
        return (self.root / name).open("rb")

    def read_sidecar(self, name: str) -> bytes | None:
        path = self.root.parent / name
        return path.read_bytes() if path.is_file() and not path.is_symlink() else None


class ZipStorage:
    """The record in the zip archive at `path`."""

    def __init__(self, path: Path) -> None:
        with translate_storage_errors(path.name):
            self._zip = zipfile.ZipFile(path)
        members = [member for member in self._zip.infolist() if not member.is_dir()]
        _check_file_count(len(members))
        if sum(member.file_size for member in members) > MAX_EXPANSION * path.stat().st_size:
            raise RecordError(
                f"{path.name} expands to more than the limit of {MAX_EXPANSION} times its size."
            )
        self._members: dict[str, zipfile.ZipInfo] = {}
        for member in members:
            name, parts = member.filename, PurePosixPath(member.filename).parts
            if name.startswith("/") or ".." in parts or "\\" in name or ":" in name:
                raise RecordError(f"{path.name} contains {name!r}, which leaves its directory.")
            if stat.S_ISLNK(member.external_attr >> 16):
                raise RecordError(f"{path.name} contains the link {name!r}, expected a file.")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise RecordError(f"{path.name} contains {name!r}, neither stored nor deflated.")
            if name in self._members:
                raise RecordError(f"{path.name} contains {name!r} twice.")
            self._members[name] = member

    def list_sizes(self) -> dict[str, int]:
        return {
            name.removeprefix(ARCHIVED_RECORD): member.file_size
            for name, member in self._members.items()
            if name.startswith(ARCHIVED_RECORD) and "/." not in name
        }

    def open(self, name: str) -> IO[bytes]:
        return self._zip.open(ARCHIVED_RECORD + name)

    def read_sidecar(self, name: str) -> bytes | None:
        if name not in self._members:
            return None
        with translate_storage_errors(name), self._zip.open(name) as file:
            return file.read(self._members[name].file_size)


def write_archive(file: IO[bytes], members: Iterable[tuple[str, bytes]]) -> None:
    """Write `members` to `file` reproducibly: without times, owners or compression."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members:
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, (stat.S_IFREG | 0o644) << 16
            archive.writestr(member, content)


@contextmanager
def translate_storage_errors(name: str) -> Iterator[None]:
    """Raise a RecordError that names the file `name` in place of a decompression error."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise RecordError(f"{name} is damaged: {error}.") from None


def _check_file_count(file_count: int) -> None:
    if file_count > MAX_FILES:
        raise RecordError(f"The record has {file_count:,} files; the limit is {MAX_FILES:,}.")
