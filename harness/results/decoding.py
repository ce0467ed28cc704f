"""Decode the token table of a ledger part into readings."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from harness.spec.layout import Indices
from harness.spec.requests import TOKEN_COLUMNS, Tokens, Vectors
from harness.spec.sweeps import SweepReadings


class TokenRows:
    """The sequences of one part's token `table`, indexed by the row of their instance."""

    def __init__(self, table: pa.Table) -> None:
        table = table.combine_chunks()
        self.rows = table["row"].to_numpy()
        # Sequence i is the table rows `_offsets[i]` up to `_offsets[i + 1]`.
        self._offsets = np.append(np.flatnonzero(table["position"].to_numpy() == 0), len(table))
        self._sequence_rows = self.rows[self._offsets[:-1]]
        self._sequence_requests = table["request"].to_numpy()[self._offsets[:-1]]
        values = np.column_stack([table[name].to_numpy() for name in TOKEN_COLUMNS])
        self._values = values.astype(np.float32)
        watched = table["watched"].combine_chunks()
        self._watched_offsets, self._watched = watched.offsets.to_numpy(), watched.values.to_numpy()
        self._stops, self._texts = (
            table[name].take(self._offsets[1:] - 1).combine_chunks() for name in ("stop", "text")
        )

    def iter_sequences(self, row: int) -> Iterator[tuple[int, Tokens]]:
        """Yield each sequence of `row`, with the index of its request."""
        for index in range(*self._sequence_rows.searchsorted((row, row + 1))):
            table = self._slice_table(*self._offsets[index : index + 2])
            tokens = Tokens(table, self._stops[index].as_py(), self._texts[index].as_py())
            yield self._sequence_requests[index], tokens

    def read_sweep(self, start: int, request_counts: Indices) -> SweepReadings:
        """Return the readings of the rows from `start` on, which have `request_counts` requests.

        Raises:
            ValueError: if the rows that have requests differ in their number or lengths.
        """
        mask = request_counts > 0
        rows = start + np.flatnonzero(mask)
        first, last = self._sequence_rows.searchsorted((start, start + len(mask)))
        if not len(rows) and first == last:
            return SweepReadings(mask, [])
        offsets = self._offsets[first : last + 1]
        lengths = np.diff(offsets).reshape(len(rows), -1)
        requests = self._sequence_requests[first:last].reshape(lengths.shape)
        if not (
            lengths.size
            and (lengths == lengths[0]).all()
            and (requests == requests[0]).all()
            and (self._sequence_rows[first:last].reshape(lengths.shape) == rows[:, None]).all()
            and (request_counts[mask] == requests[0].max() + 1).all()
        ):
            raise ValueError("the rows of one item score different continuations")
        values = self._slice_table(offsets[0], offsets[-1])
        by_row = values.reshape(len(rows), -1, values.shape[1])
        tables = np.split(by_row, np.cumsum(lengths[0])[:-1], axis=1)
        by_request = [
            tuple(tables[index] for index in np.flatnonzero(requests[0] == request))
            for request in np.unique(requests[0])
        ]
        return SweepReadings(mask, by_request)

    def _slice_table(self, start: int, stop: int) -> Vectors:
        values = self._values[start:stop]
        watched = self._watched[self._watched_offsets[start] : self._watched_offsets[stop]]
        return np.hstack([values, watched.reshape(len(values), -1)]) if len(watched) else values
