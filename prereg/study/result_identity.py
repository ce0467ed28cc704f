"""Fingerprints that recognize results by their values, whatever file they were read from."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ledgers.canonical_json import hash_bytes

type Floats = NDArray[np.float64]

MAX_FINGERPRINT_ROWS = 2_000_000
# Independent results are equal by chance with a probability of about 2 ** -MIN_BITS.
MIN_BITS = 40
MIN_DISTINCT_VALUES = 16
MAX_PERIOD = 10


def fingerprint_rows(ids: Sequence[str], values: Floats) -> str:
    """Hash the rows (`ids`, `values`) in any order, to the digits that survive a re-save.

    Plans store this hash in `seen_results`, so its definition cannot change.
    """
    pairs = zip(ids, values.astype(np.float32).tolist(), strict=True)
    return hash_bytes(
        "\n".join(sorted(f"{item_id}\t{value:.5g}" for item_id, value in pairs)).encode()
    )


def fingerprint_values(values: Floats) -> Iterator[str]:
    """Yield hashes of `values` (items x conditions) that do not depend on ids or level names.

    Values that independent results could equal by chance, such as a few 0/1 scores, yield none.
    """
    # Adding 0 turns -0 into 0, and every missing value gets one representation.
    rows = np.sort(np.where(np.isfinite(values), values + 0.0, np.inf), axis=1).astype("<f4")
    distinct, counts = np.unique(rows, return_counts=True)
    if np.count_nonzero(distinct != np.round(distinct)) >= MIN_DISTINCT_VALUES:
        # Dividing by the gcd gives the same counts when every row is repeated.
        counts = (counts // np.gcd.reduce(counts)).astype("<i8")
        yield hash_bytes(b"multiset" + distinct.tobytes() + counts.tobytes())
    elif _estimate_bits(rows) >= MIN_BITS:
        yield hash_bytes(b"sequence" + rows.tobytes())


def _estimate_bits(rows: NDArray[np.float32]) -> float:
    """Estimate the information in `rows`. Constant, sorted and periodic rows have little."""
    codes = np.unique(rows, axis=0, return_inverse=True)[1]
    differences = (codes[lag:] - codes[:-lag] for lag in range(1, MAX_PERIOD + 1))
    return min(map(_compute_entropy, (codes, *differences)))


def _compute_entropy(codes: NDArray[np.int64]) -> float:
    counts = np.unique(codes, return_counts=True)[1]
    return float(-(counts * np.log2(counts / max(len(codes), 1))).sum())
