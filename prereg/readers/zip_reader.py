"""The stored, deflated or Zstandard members of a ZIP archive, within the size limits."""

import os
import struct
import zlib
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZIP_ZSTANDARD, BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from harness.errors import InputError
from prereg.readers import limits

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field.


class ZipReader:
    """The archive at `path`, which is called `name` in messages.

    Raises:
        InputError: The archive is corrupt, or exceeds a size limit.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        try:
            with ZipFile(path) as archive:
                # Inspect appends a retried sample under the same name, and the last entry applies.
                self.members = {member.filename: member for member in archive.infolist()}
        except (BadZipFile, NotImplementedError) as error:
            raise self._create_corruption_error(str(error)) from None
        self.uncompressed_size = sum(member.file_size for member in self.members.values())
        max_size = min(limits.ARCHIVE_BYTES, limits.ARCHIVE_RATIO * path.stat().st_size)
        if self.uncompressed_size > max_size:
            raise InputError(
                f"{name}: uncompressed size is {self.uncompressed_size >> 20} MiB; the limits are "
                f"{limits.ARCHIVE_BYTES >> 30} GiB and {limits.ARCHIVE_RATIO} times the archive's "
                "size. Export its scores as CSV, and import that."
            )

    def read(self, filename: str) -> bytes:
        """Return the member `filename`, decompressing no more than its declared size.

        Raises:
            InputError: The member is too large, or does not match its size or checksum.
        """
        member = self.members[filename]
        size = max(member.file_size, member.compress_size)
        limits.check_in_memory_size(size, f"{self._name}, {filename}")
        try:
            data = self._decompress(self._read_compressed(member), member)
        except (OSError, struct.error, zlib.error) as error:
            raise self._create_corruption_error(f"{filename}: {error}") from None
        if len(data) != member.file_size or zlib.crc32(data) != member.CRC:
            raise self._create_corruption_error(f"{filename} does not match its checksum")
        return data

    def _read_compressed(self, member: ZipInfo) -> bytes:
        with self._path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
            return file.read(member.compress_size)

    def _decompress(self, data: bytes, member: ZipInfo) -> bytes:
        # zipfile reads only the first Zstandard frame of a member, and Inspect writes several.
        if member.compress_type == ZIP_ZSTANDARD:
            frames = pa.CompressedInputStream(pa.BufferReader(data), "zstd")
            return bytes(frames.read(member.file_size + 1))
        if member.compress_type == ZIP_DEFLATED:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.file_size + 1)
        if member.compress_type == ZIP_STORED:
            return data
        raise self._create_corruption_error(
            f"compression method {member.compress_type} is not deflate or zstd"
        )

    def _create_corruption_error(self, cause: str) -> InputError:
        return InputError(
            f"{self._name} is not a complete, readable archive ({cause}). Copy it again after "
            "the program that writes it has finished."
        )
