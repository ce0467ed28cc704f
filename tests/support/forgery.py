"""Rewrite a record as its owner could, and recompute every hash. It imports nothing from prereg."""

import hashlib
import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import rfc8785
from pyarrow import parquet


def hash_bytes(content):
    """Return the hexadecimal SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()


class Forgery:
    """An in-memory copy of the record of `study`: its journal `entries`, and `files` by path."""

    def __init__(self, study):
        self.record_directory = Path(study, "record")
        journal_paths = sorted(self.record_directory.glob("journal/*"))
        self.entries = [json.loads(path.read_bytes()) for path in journal_paths]
        names = [name for entry in self.entries for name in entry["files"]]
        self.files = {name: (self.record_directory / name).read_bytes() for name in names}

    def find_files(self, pattern):
        """Return the paths in `files` that match the glob `pattern`."""
        return [name for name in self.files if Path(name).match(pattern)]

    def edit_tables(self, pattern, edit_frame):
        """Apply `edit_frame` to each Parquet file that matches `pattern`, and return `self`.

        `edit_frame` takes a data frame, and either returns a new one or mutates it.
        """
        for name in self.find_files(pattern):
            table = parquet.read_table(io.BytesIO(self.files[name]))
            frame, sink = table.to_pandas(), io.BytesIO()
            edited_frame = edit_frame(frame)
            frame = frame if edited_frame is None else edited_frame
            parquet.write_table(pa.Table.from_pandas(frame, table.schema, False), sink)
            self.files[name] = sink.getvalue()
        return self

    def edit_lock(self, mutate_lock):
        """Apply `mutate_lock` to the only lock, update its digest everywhere, and return `self`."""
        (name,) = self.find_files("locks/*")
        lock = json.loads(self.files.pop(name))
        mutate_lock(lock)
        content = rfc8785.dumps(lock)
        self.files[f"locks/{hash_bytes(content)}.json"] = content
        self.entries = json.loads(
            json.dumps(self.entries).replace(Path(name).stem, hash_bytes(content))
        )
        return self

    def remove_attempt(self, attempt_number):
        """Remove the journal entries of the attempt `attempt_number`, and return `self`."""
        self.entries = [
            entry for entry in self.entries if entry["event"]["attempt"] != attempt_number
        ]
        return self

    def write_record(self):
        """Overwrite the record, with new manifests and hash chain. Return the study directory."""
        shutil.rmtree(self.record_directory)
        digests, previous_digest = {}, None
        for index, entry in enumerate(self.entries):
            for name in sorted(entry["files"], key=lambda name: name.endswith("manifest.sha256")):
                is_manifest = name.endswith(".sha256")
                content = _build_manifest(name, digests) if is_manifest else self.files[name]
                entry["files"][name] = digests[name] = self._write_file(name, content)
            content = rfc8785.dumps(entry | {"index": index, "previous": previous_digest})
            entry_name = f"journal/{index:06d}-{hash_bytes(content)[:16]}.json"
            previous_digest = self._write_file(entry_name, content)
        return self.record_directory.parent

    def _write_file(self, name, content):
        path = self.record_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return hash_bytes(content)


def _build_manifest(manifest_name, digests):
    lock_name = [name for name in digests if name.startswith("locks/")][-1]
    attempt_directory = str(Path(manifest_name).parent)
    attempt_files = sorted(name for name in digests if name.startswith(attempt_directory))
    return "".join(f"{digests[name]}  {name}\n" for name in (lock_name, *attempt_files)).encode()
