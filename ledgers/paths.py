"""The path of each file inside a record, and of the files that are packed beside it."""

from typing import Literal
from urllib.parse import quote

from ledgers.journal import RowRange

MANIFEST = "manifest.sha256"

HEAD_STAMP = "head.tsr"

HEAD_SIGNATURE = "head.sig"

VERDICT_FILE = "verdict.json"

RECORD = "record"


def get_attempt_directory(number: int, run: str) -> str:
    return f"attempts/{number:03d}-{run}"


def get_lock_path(digest: str) -> str:
    return f"locks/{digest}.json"


def get_part_path(
    directory: str, span: RowRange, table: Literal["instances", "tokens", "arrays"]
) -> str:
    suffix = "safetensors" if table == "arrays" else "parquet"
    return f"{directory}/{span.stage}/{table}-{span.start:010d}.{suffix}"


def get_fit_path(directory: str, stage: str) -> str:
    return f"{directory}/{stage}/fit.safetensors"


def get_adapter_paths(directory: str, adapter: str) -> list[str]:
    """Return the paths of the two files of `adapter`, under the names that peft uses."""
    names = ("adapter_config.json", "adapter_model.safetensors")
    return [f"{directory}/adapters/{quote(adapter, safe='')}/{name}" for name in names]


def get_timestamp_path(lock: str) -> str:
    return f"timestamps/{lock}.tsr"


def get_signature_path(lock_digest: str) -> str:
    return f"signatures/{lock_digest}.sig"
