"""The array form of requests and readings: one prompt under many edits, with no object per edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from harness.spec.layout import Indices
from harness.spec.requests import TOKEN_COLUMNS, Edit, Reading, Request, Vectors

# One array for each continuation, of shape variants x tokens x the columns of `Tokens.table`.
type SweepTables = tuple[Vectors, ...]


@dataclass(frozen=True, eq=False)
class EditSweep:
    """Variants of `request`, which only scores continuations and has no edit of its own.

    Variant `i` has the edit `edits[edit_indices[i]]`, with `scales[i]` in place of its scale.
    """

    request: Request
    edits: Sequence[Edit]
    edit_indices: Indices
    scales: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.scales)

    def expand_requests(self) -> list[Request]:
        """Return each variant as a request."""
        return [
            replace(self.request, edit=replace(self.edits[index], scale=scale))
            for index, scale in zip(self.edit_indices.tolist(), self.scales.tolist(), strict=True)
        ]


@dataclass(frozen=True, eq=False)
class SweepRequests:
    """The requests of several rows of one item. `mask` selects the rows that have any.

    Each sweep has a variant for each selected row. If `mask` selects none, there is no sweep.
    """

    mask: NDArray[np.bool_]
    sweeps: Sequence[EditSweep]


@dataclass(frozen=True, eq=False)
class SweepReadings:
    """The results of a `SweepRequests`: its `mask`, and the `tables` of each of its sweeps."""

    mask: NDArray[np.bool_]
    tables: Sequence[SweepTables]


def stack_readings(readings: Sequence[Reading]) -> SweepTables:
    """Return the tables of `readings`, which must all score the same continuations."""
    continuations = zip(*(reading.sequences for reading in readings), strict=True)
    return tuple(np.stack([tokens.table for tokens in variants]) for variants in continuations)


def read_sweeps_as_requests(
    read: Callable[[Sequence[Request]], list[Reading]], sweeps: Sequence[EditSweep]
) -> list[SweepTables]:
    """Return the tables of `sweeps`, from one call of `read` with a request for each variant."""
    readings = iter(read([request for sweep in sweeps for request in sweep.expand_requests()]))
    return [stack_readings(list(islice(readings, len(sweep)))) for sweep in sweeps]


def compute_log_probs(table: Vectors) -> NDArray[np.float64]:
    """Return the log-probability of each token of `table`, whose last axis holds the columns."""
    logits, log_z = (table[..., TOKEN_COLUMNS.index(name)] for name in ("logit", "log_z"))
    return np.subtract(logits, log_z, dtype=np.float64)


def is_greedy(table: Vectors) -> NDArray[np.bool_]:
    """Return, for each sequence of `table`, whether all its tokens have the highest logit."""
    tokens, top_tokens = (table[..., TOKEN_COLUMNS.index(name)] for name in ("token", "top_token"))
    return np.asarray((tokens == top_tokens).all(axis=-1))
