"""Compare stored readings with replayed ones, within a tolerance.

A relative error is max|stored - replayed| / max(1, max|replayed|).
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.spec.requests import TOKEN_COLUMNS, Tokens

# The largest relative error against float32, by the dtype of the run.
TOLERANCE_CAPS = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 15e-2}
# For a float32 run that was recorded with the verifier's own device and libraries.
SAME_ENVIRONMENT_CAP = 1e-4

LOGIT_COLUMNS = [TOKEN_COLUMNS.index(name) for name in ("logit", "top_logit", "runner_up_logit")]
_TOP_TOKEN = TOKEN_COLUMNS.index("top_token")


class MismatchError(Exception):
    """A stored reading is not what the model returns."""


class InputMismatchError(MismatchError):
    """A stored reading answers other tokens than the task builds from the lock."""


@dataclass(frozen=True, slots=True, eq=False)
class ReplayedTokens(Tokens):
    """A response that the reference read.

    shortfall: how far each logit must move, in nats, for decoding to select all of its tokens
    """

    shortfall: float = 0.0


@dataclass
class ReplayComparison:
    """Counts and largest errors over every comparison that it has made."""

    row_count: int = 0
    token_count: int = 0
    near_tie_count: int = 0
    fit_count: int = 0
    max_logit_error: float = 0.0
    max_array_error: float = 0.0

    def compare_tokens(self, stored: Tokens, replayed: Tokens, tolerance: float) -> None:
        """Check one sequence, whose logits may have a relative error of `tolerance`.

        Raises:
            MismatchError: if the tokens, text or logits of `stored` are not those of `replayed`.
        """
        if stored.table.shape != replayed.table.shape or stored.ids != replayed.ids:
            raise InputMismatchError(f"its token ids are {stored.ids}, expected {replayed.ids}")
        if (stored.stop, stored.text) != (replayed.stop, replayed.text):
            raise MismatchError("its text or stop reason does not follow from its tokens")
        replayed_logits = get_logits(replayed)
        error = compute_relative_error(get_logits(stored), replayed_logits)
        self.token_count += len(replayed_logits)
        self.max_logit_error = max(self.max_logit_error, error)
        if error > tolerance:
            raise MismatchError(f"its relative logit error is {error:.2g}, above {tolerance:g}")

        # Rounding can reorder two logits that are each within this of their replayed values.
        max_shift = tolerance * np.abs(replayed_logits).max(initial=1.0)
        is_reordered = stored.table[:, _TOP_TOKEN] != replayed.table[:, _TOP_TOKEN]
        self.near_tie_count += int(is_reordered.sum())
        _, top, runner_up = replayed.table[:, LOGIT_COLUMNS].T
        if (is_reordered & (top - runner_up > 2 * max_shift)).any():
            raise MismatchError("its top token is not the model's, and the two are not nearly tied")
        if isinstance(replayed, ReplayedTokens) and replayed.shortfall > max_shift:
            raise MismatchError("it has a generated token that the locked decoding does not select")

    def compare_array(
        self,
        name: str,
        stored: NDArray[np.generic],
        replayed: NDArray[np.generic],
        tolerance: float,
    ) -> None:
        """Check the array `name`, which may have a relative error of `tolerance`.

        Raises:
            MismatchError: if the shape or the values of `stored` are not those of `replayed`.
        """
        if stored.shape != replayed.shape:
            raise MismatchError(
                f'its array "{name}" has the shape {stored.shape}, expected {replayed.shape}'
            )
        # Layers are compared separately, since their magnitudes differ by orders of magnitude.
        pairs = zip(stored, replayed, strict=True) if stored.ndim > 1 else [(stored, replayed)]
        error = max((compute_relative_error(*pair) for pair in pairs), default=0.0)
        self.max_array_error = max(self.max_array_error, error)
        if error > tolerance:
            raise MismatchError(
                f'its array "{name}" has a relative error of {error:.2g}, above {tolerance:g}'
            )


def get_logits(tokens: Tokens) -> NDArray[np.float32]:
    """Return the table of `tokens` without its token ids."""
    return np.delete(tokens.table, (0, _TOP_TOKEN), axis=1)


def compute_relative_error(stored: NDArray[np.generic], replayed: NDArray[np.generic]) -> float:
    """Return the relative error of `stored`. It is infinite if non-finite values differ."""
    actual, expected = (np.asarray(array, dtype=np.float64) for array in (stored, replayed))
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    actual, expected = actual[is_finite], expected[is_finite]
    differences = np.nan_to_num(np.abs(actual - expected), nan=math.inf, posinf=math.inf)
    return float(differences.max(initial=0) / np.abs(expected).max(initial=1.0))
