"""What decides a reading's last bits, beyond the device and the libraries."""

from functools import cache
from pathlib import Path

import torch

from ledgers.canonical_json import compute_digest, hash_file


def describe_engine_build() -> dict[str, str]:
    """Return a digest of the harness's source, and the thread count, which orders CPU sums."""
    return {"harness_sha256": _hash_harness_source(), "threads": str(torch.get_num_threads())}


@cache
def _hash_harness_source() -> str:
    root = Path(__file__).parents[1]
    return compute_digest(
        {p.relative_to(root).as_posix(): hash_file(p) for p in root.rglob("*.py")}
    )
