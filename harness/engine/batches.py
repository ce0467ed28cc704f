"""Many requests and readings as arrays, so that a sweep needs no Python object for each row."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.spec.ragged import IntArray, compute_offsets, select_ranges
from harness.spec.requests import TOKEN_COLUMNS, Edit, Reading, Request, Tokens, Vectors
from harness.spec.sweeps import EditSweep, SweepTables

type ObjectArray = NDArray[np.object_]

NO_EDIT = -1

_get_unedited_key = attrgetter(*(field.name for field in fields(Request) if field.name != "edit"))


@dataclass(frozen=True, eq=False)
class RequestBatch:
    """Requests as combinations of a few unedited requests and a few edits.

    Request `i` is `templates[template_indices[i]]` under the edits `edits[edit_indices[i]]`, each
    with its `scale` multiplied by `scales[i]`. The edit index NO_EDIT leaves it unedited. The
    templates' own `edit` is ignored.
    """

    templates: Sequence[Request]
    edits: Sequence[tuple[Edit, ...]]
    template_indices: IntArray
    edit_indices: IntArray
    scales: NDArray[np.float64]

    @classmethod
    def from_requests(cls, requests: Sequence[Request]) -> RequestBatch:
        """Return `requests` as a batch, in the same order."""
        indices = np.arange(len(requests))
        edits = [request.edits for request in requests]
        return cls(requests, edits, indices, indices, np.ones(len(requests)))

    @classmethod
    def from_sweeps(cls, sweeps: Sequence[EditSweep]) -> RequestBatch:
        """Return the variants of all `sweeps`, in order."""
        codes: dict[Edit, int] = {}
        edit_indices = []
        for sweep in sweeps:
            sweep_codes = np.array([codes.setdefault(edit, len(codes)) for edit in sweep.edits])
            edit_indices.append(sweep_codes[sweep.edit_indices])
        return cls(
            [sweep.request for sweep in sweeps],
            [(edit if edit.scale == 1 else replace(edit, scale=1.0),) for edit in codes],
            np.repeat(np.arange(len(sweeps)), [*map(len, sweeps)]),
            np.concatenate(edit_indices),
            np.concatenate([sweep.scales for sweep in sweeps]),
        )

    def __len__(self) -> int:
        return len(self.template_indices)

    def __getitem__(self, index: int) -> Request:
        edit_index, scale = int(self.edit_indices[index]), float(self.scales[index])
        edits: tuple[Edit, ...] = () if edit_index == NO_EDIT else self.edits[edit_index]
        if scale != 1:
            edits = tuple(replace(edit, scale=edit.scale * scale) for edit in edits)
        template = self.templates[int(self.template_indices[index])]
        return replace(template, edit=edits[0] if len(edits) == 1 else edits or None)

    def __iter__(self) -> Iterator[Request]:
        return map(self.__getitem__, range(len(self)))

    def select_requests(self, indices: IntArray) -> RequestBatch:
        """Return the requests at `indices`, with only the templates and edits that they use."""
        templates, template_indices = np.unique(self.template_indices[indices], return_inverse=True)
        edits, edit_indices = np.unique(
            np.append(self.edit_indices[indices], NO_EDIT), return_inverse=True
        )
        return RequestBatch(
            [self.templates[index] for index in templates.tolist()],
            [self.edits[index] for index in edits[1:].tolist()],
            template_indices,
            edit_indices[:-1] - 1,
            self.scales[indices],
        )

    def deduplicate(self) -> tuple[RequestBatch, IntArray]:
        """Return the distinct requests, and the index among them of each request.

        An edit of scale 0 is dropped, so that its request equals the unedited one.
        """
        templates: dict[Hashable, tuple[int, Request]] = {}
        template_codes = [
            templates.setdefault(_get_unedited_key(template), (len(templates), template))[0]
            for template in self.templates
        ]
        edits, edit_codes, edit_scales = _normalize_edits(self.edits)
        scales = self.scales * edit_scales[self.edit_indices]
        edit_indices = np.where(scales == 0, NO_EDIT, edit_codes[self.edit_indices])
        template_indices = np.array(template_codes, np.int64)[self.template_indices]
        distinct_scales, scale_codes = np.unique(scales, return_inverse=True)
        keys = (template_indices * (len(edits) + 1) + edit_indices) * len(distinct_scales)
        _, indices, inverse = np.unique(keys + scale_codes, return_index=True, return_inverse=True)
        distinct_templates = [template for _, template in templates.values()]
        batch = RequestBatch(distinct_templates, edits, template_indices, edit_indices, scales)
        return batch.select_requests(indices), inverse


def _normalize_edits(
    edit_tuples: Sequence[tuple[Edit, ...]],
) -> tuple[list[tuple[Edit, ...]], IntArray, NDArray[np.float64]]:
    """Return the distinct tuples, then each tuple's index among them and its factored-out scale.

    Both arrays end with an entry for NO_EDIT.
    """
    distinct: list[tuple[Edit, ...]] = []
    codes_by_key: dict[Hashable, int] = {}
    codes, scales = np.full(len(edit_tuples) + 1, NO_EDIT), np.zeros(len(edit_tuples) + 1)
    for index, edit_tuple in enumerate(edit_tuples):
        if not (edits := [edit for edit in edit_tuple if edit.scale != 0 and edit.layers]):
            continue
        scales[index] = scale = edits[0].scale
        key = tuple((edit.compute_key(), edit.scale / scale) for edit in edits)
        codes[index] = code = codes_by_key.setdefault(key, len(distinct))
        if code == len(distinct):
            if scale != 1:
                edits = [replace(edit, scale=edit.scale / scale) for edit in edits]
            distinct.append(tuple(edits))
    return distinct, codes, scales


@dataclass(frozen=True, eq=False)
class ReadingBatch:
    """Readings as arrays. Indexing gives one `Reading`.

    table:            every sequence's token rows in order, as in `Tokens`, with as many watched
                      columns as the widest reading has
    sequence_offsets: sequence `s` has the rows from `sequence_offsets[s]` to `[s + 1]`
    reading_offsets:  reading `i` has the sequences from `reading_offsets[i]` to `[i + 1]`
    watch_counts:     for each reading, how many watched columns are its own
    stops, texts:     for each sequence, a string, or None unless it was generated
    arrays:           for each reading, its mapping of named arrays, or None if it has none
    """

    table: Vectors
    sequence_offsets: IntArray
    reading_offsets: IntArray
    watch_counts: IntArray
    stops: ObjectArray
    texts: ObjectArray
    arrays: ObjectArray

    @classmethod
    def from_readings(cls, readings: Sequence[Reading]) -> ReadingBatch:
        """Return `readings` as a batch, in the same order."""
        sequences = [tokens for reading in readings for tokens in reading.sequences]
        watch_counts = [r.sequences[0].watched.shape[1] if r.sequences else 0 for r in readings]
        return cls(
            _stack_tables([tokens.table for tokens in sequences]),
            compute_offsets([len(tokens.table) for tokens in sequences]),
            compute_offsets([len(reading.sequences) for reading in readings]),
            np.array(watch_counts, np.int64),
            _to_object_array([tokens.stop for tokens in sequences]),
            _to_object_array([tokens.text for tokens in sequences]),
            _to_object_array([reading.arrays or None for reading in readings]),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[ReadingBatch]) -> ReadingBatch:
        """Return the readings of all `batches`, in order."""
        if len(batches) <= 1:
            return batches[0] if batches else cls.from_readings([])
        return cls(
            _stack_tables([batch.table for batch in batches]),
            compute_offsets(np.concatenate([np.diff(b.sequence_offsets) for b in batches])),
            compute_offsets(np.concatenate([np.diff(b.reading_offsets) for b in batches])),
            np.concatenate([batch.watch_counts for batch in batches]),
            np.concatenate([batch.stops for batch in batches]),
            np.concatenate([batch.texts for batch in batches]),
            np.concatenate([batch.arrays for batch in batches]),
        )

    def __len__(self) -> int:
        return len(self.watch_counts)

    def __getitem__(self, index: int) -> Reading:
        first, stop = self.reading_offsets[index : index + 2].tolist()
        offsets = self.sequence_offsets[first : stop + 1].tolist()
        width = len(TOKEN_COLUMNS) + int(self.watch_counts[index])
        sequences = tuple(
            Tokens(self.table[start:end, :width], self.stops[sequence], self.texts[sequence])
            for sequence, start, end in zip(range(first, stop), offsets, offsets[1:], strict=False)
        )
        arrays: Mapping[str, Vectors] = self.arrays[index] or {}
        return Reading(sequences, arrays)

    def __iter__(self) -> Iterator[Reading]:
        return map(self.__getitem__, range(len(self)))

    def split_sweeps(self, sweeps: Sequence[EditSweep]) -> Iterator[SweepTables]:
        """Yield the tables of each of `sweeps`, whose variants these readings answer."""
        start = 0
        for sweep in sweeps:
            offsets = compute_offsets([*map(len, sweep.request.score)]).tolist()
            width = len(TOKEN_COLUMNS) + len(sweep.request.watch)
            rows = self.table[start : start + len(sweep) * offsets[-1], :width]
            variants = rows.reshape(len(sweep), offsets[-1], width)
            yield tuple(variants[:, first:stop] for first, stop in pairwise(offsets))
            start += len(rows)

    def select_readings(self, indices: IntArray) -> ReadingBatch:
        """Return the readings at `indices`, which may repeat."""
        sequences = select_ranges(self.reading_offsets, indices)
        rows = select_ranges(self.sequence_offsets, sequences.values)
        return ReadingBatch(
            self.table[rows.values],
            rows.offsets,
            sequences.offsets,
            self.watch_counts[indices],
            self.stops[sequences.values],
            self.texts[sequences.values],
            self.arrays[indices],
        )


def _stack_tables(tables: Sequence[Vectors]) -> Vectors:
    """Concatenate the rows of `tables`, padding the narrower ones with zeros."""
    width = max((table.shape[1] for table in tables), default=len(TOKEN_COLUMNS))
    padded = (
        table if table.shape[1] == width else np.pad(table, ((0, 0), (0, width - table.shape[1])))
        for table in tables
    )
    return np.concatenate([np.empty((0, width), np.float32), *padded])


def _to_object_array(values: Sequence[Any]) -> ObjectArray:
    return np.fromiter(values, object, len(values))
