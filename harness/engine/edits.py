"""Edits as arrays of terms, and their application to hidden states."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.engine.batches import RequestBatch
from harness.spec.ragged import IntArray, Ragged, compute_offsets, select_ranges
from harness.spec.requests import OPERATIONS, Edit, Operation

# A position or layer beyond that of any model.
UNBOUNDED = 1 << 30


class EditStage(NamedTuple):
    """One operation on one layer's output. It changes a row at most once."""

    layer: int
    operation: Operation


class EditTerms:
    """The edits of a batch, as one term for each request, layer and range of positions.

    A request's terms are contiguous, between two `offsets`. Term `i` applies `stages[j]`, with
    `j = stage_indices[i]`, at the positions from `starts[i]` to `stops[i]`.

    `first_positions` and `first_layers` give each request's earliest edited position and layer.
    Requests with equal `variants` have the same terms.
    """

    def __init__(self, batch: RequestBatch, device: torch.device) -> None:
        self.device = device
        template_lengths = np.array([len(template.prompt) for template in batch.templates])
        prompt_lengths = template_lengths[batch.template_indices]
        # Positions are resolved once for each distinct pair of edits and prompt length.
        pairs, pair_indices = np.unique(
            batch.edit_indices * UNBOUNDED + prompt_lengths, return_inverse=True
        )
        edit_indices, lengths = np.divmod(pairs, UNBOUNDED)
        table, scales, edit_offsets = self._tabulate_edits(batch)
        pair_terms = select_ranges(edit_offsets, edit_indices % (len(batch.edits) + 1))
        layers, orders, operations, vector_indices, starts, stops = table[pair_terms.values].T
        term_pairs = pair_terms.list_indices
        is_relative = np.bincount(term_pairs, (starts < 0) | (stops < 0), len(pairs)) > 0
        starts, stops = (
            np.where(bounds < 0, bounds + lengths[term_pairs] + 1, bounds)
            for bounds in (starts, stops)
        )
        codes, stage_indices = np.unique(
            (layers * UNBOUNDED + orders) * len(OPERATIONS) + operations, return_inverse=True
        )
        self.stages = [
            EditStage(code // len(OPERATIONS) // UNBOUNDED, OPERATIONS[code % len(OPERATIONS)])
            for code in codes.tolist()
        ]

        terms = select_ranges(pair_terms.offsets, pair_indices)
        self.offsets = terms.offsets
        self.stage_indices = stage_indices[terms.values]
        self.vector_indices = vector_indices[terms.values]
        self.starts, self.stops = starts[terms.values], stops[terms.values]
        term_scales = scales[pair_terms.values][terms.values] * batch.scales[terms.list_indices]
        self.scales = term_scales.astype(np.float32)

        firsts = np.full((2, len(pairs)), UNBOUNDED)
        np.minimum.at(firsts[0], term_pairs, starts)
        np.minimum.at(firsts[1], term_pairs, layers)
        self.first_positions, self.first_layers = firsts[:, pair_indices]
        pair_variants = np.where(is_relative, np.arange(len(pairs)), len(pairs) + 1 + edit_indices)
        distinct_scales, scale_codes = np.unique(batch.scales, return_inverse=True)
        self.variants = pair_variants[pair_indices] * len(distinct_scales) + scale_codes

    def _tabulate_edits(self, batch: RequestBatch) -> tuple[IntArray, np.ndarray, IntArray]:
        """Upload `vectors`, and return the terms of each edit tuple, their scales and offsets.

        The offsets end with an empty range, for unedited requests.
        """
        rows: list[tuple[int, ...]] = []
        scales, counts, vectors, vector_count = [], [], [], 0
        for edits in batch.edits:
            first_row = len(rows)
            for order, edit in enumerate(edits):
                operation, bounds = OPERATIONS.index(edit.operation), list(_get_bounds(edit))
                stride = len(bounds) if edit.vectors.ndim == 3 else 1
                rows += [
                    (layer, order, operation, vector_count + i * stride + j % stride, start, stop)
                    for i, layer in enumerate(edit.layers)
                    for j, (start, stop) in enumerate(bounds)
                ]
                scales += [edit.scale] * (len(edit.layers) * len(bounds))
                vectors.append(_prepare_vectors(edit))
                vector_count += len(vectors[-1])
            counts.append(len(rows) - first_row)
        stacked = np.concatenate(vectors, dtype=np.float32) if vectors else np.empty((0, 0))
        self.vectors = torch.as_tensor(stacked, device=self.device)
        table = np.array(rows, np.int64).reshape(-1, 6)
        return table, np.array(scales, np.float64), compute_offsets([*counts, 0])

    def select_terms(self, request_indices: IntArray) -> Ragged:
        """Return the term indices of each of `request_indices`."""
        return select_ranges(self.offsets, request_indices)


def _prepare_vectors(edit: Edit) -> np.ndarray:
    """Return the vectors of `edit` as rows. For "project", each has the length 1 or 0."""
    rows = edit.vectors.reshape(-1, edit.vectors.shape[-1])
    if edit.operation != "project":
        return rows
    # The square of a float32 value can overflow or underflow in float32.
    lengths = np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)
    return np.divide(rows, lengths, out=np.zeros_like(rows), where=lengths != 0)


def _get_bounds(edit: Edit) -> Iterator[tuple[int, int]]:
    """Yield the ranges of `edit.positions`. A bound of -1 is the prompt's length, and so on."""
    if isinstance(edit.positions, str):
        named = {"last": (-2, -1), "prompt": (0, -1), "generated": (-1, UNBOUNDED)}
        yield named.get(edit.positions, (0, UNBOUNDED))
    else:
        yield from ((i - 1, i) if i < 0 else (i, i + 1) for i in edit.positions)


class RowEdits:
    """The edits of rows of hidden states. Row `i` is `positions[i]` of `request_indices[i]`.

    A row whose request index is negative is not edited.
    """

    def __init__(self, terms: EditTerms, request_indices: IntArray, positions: IntArray) -> None:
        self._vectors = terms.vectors
        self._by_layer: dict[int, list[tuple[Operation, Tensor, Tensor, Tensor]]] = {}
        keys = request_indices * UNBOUNDED + positions
        sorted_rows = np.argsort(keys, kind="stable")
        requests = np.unique(request_indices[request_indices >= 0])
        selected = terms.select_terms(requests)
        origins, indices = requests[selected.list_indices] * UNBOUNDED, selected.values
        order = np.argsort(terms.stage_indices[indices], kind="stable")
        origins, indices = origins[order], indices[order]
        bounds = origins + np.stack([terms.starts[indices], terms.stops[indices]])
        matches = Ragged.from_ranges(*np.searchsorted(keys[sorted_rows], bounds))
        indices = indices[matches.list_indices]
        counts = np.bincount(terms.stage_indices[indices], minlength=len(terms.stages)).tolist()
        if not len(indices):
            return
        columns = sorted_rows[matches.values], terms.vector_indices[indices], terms.scales[indices]
        parts = (torch.as_tensor(column, device=terms.device).split(counts) for column in columns)
        for stage, rows, vector_indices, scales in zip(terms.stages, *parts, strict=True):
            if len(rows):
                entries = self._by_layer.setdefault(stage.layer, [])
                entries.append((stage.operation, rows, vector_indices, scales))

    def apply(self, layer: int, states: Tensor) -> None:
        """Edit `states`, the rows x width output of `layer`, in place."""
        for operation, rows, vector_indices, scales in self._by_layer.get(layer, ()):
            vectors = self._vectors.index_select(0, vector_indices)
            edited = apply_operation(operation, states.index_select(0, rows), vectors, scales)
            states.index_copy_(0, rows, edited.to(states.dtype))


class DecodingEdits:
    """The edits that reach a decoding step, as tables of fixed shape: stages x requests.

    Decoding begins at the last prompt token, and from there on a request has at most one term in
    each stage.
    """

    def __init__(
        self, terms: EditTerms, request_indices: IntArray, prompt_lengths: IntArray
    ) -> None:
        selected = terms.select_terms(request_indices)
        is_reached = terms.stops[selected.values] >= prompt_lengths[selected.list_indices]
        indices, columns = selected.values[is_reached], selected.list_indices[is_reached]
        stage_indices, rows = np.unique(terms.stage_indices[indices], return_inverse=True)

        def tabulate(values: np.ndarray) -> Tensor:
            table = np.zeros((len(stage_indices), len(request_indices)), values.dtype)
            table[rows, columns] = values[indices]
            return torch.as_tensor(table, device=terms.device)

        self._vectors = terms.vectors
        self._tables = [
            tabulate(values)
            for values in (terms.vector_indices, terms.scales, terms.starts, terms.stops)
        ]
        self.stages_by_layer: dict[int, list[tuple[int, Operation]]] = defaultdict(list)
        for row, stage_index in enumerate(stage_indices.tolist()):
            layer, operation = terms.stages[stage_index]
            self.stages_by_layer[layer].append((row, operation))

    def prepare_step(self, requests: Tensor, positions: Tensor) -> None:
        """Look up each slot's vector and scale, given its request and its token's position."""
        vector_indices, scales, starts, stops = (table[:, requests] for table in self._tables)
        self._step = vector_indices, scales * ((starts <= positions) & (positions < stops))

    def apply(self, layer: int, states: Tensor) -> Tensor:
        """Return `states`, the slots x width output of `layer`, after the step's edits."""
        vector_indices, scales = self._step
        for row, operation in self.stages_by_layer[layer]:
            vectors = self._vectors.index_select(0, vector_indices[row])
            states = apply_operation(operation, states, vectors, scales[row])
        return states


def apply_operation(
    operation: Operation, states: Tensor, vectors: Tensor, scales: Tensor
) -> Tensor:
    """Return each row of `states` edited with its row of `vectors` and `scales`, in float32.

    "project" takes unit vectors.
    """
    states, scales = states.float(), scales[:, None]
    if operation == "replace":
        return torch.lerp(states, vectors, scales)
    if operation == "project":
        scales = -scales * (states * vectors).sum(1, keepdim=True)
    return torch.addcmul(states, scales, vectors)
