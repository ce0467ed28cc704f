"""Split a stage into batches, and take one batch from its rows to an encoded part."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from harness.models.backend import InferenceBackend
from harness.models.pool import ModelPool
from harness.results.encoding import Part, encode_row_part, encode_sweep_part
from harness.spec.models import MAIN
from harness.spec.requests import Reading, Request
from harness.spec.sweeps import SweepReadings
from harness.task_api.context import Context
from harness.task_api.stage_calls import (
    build_row_requests,
    build_sweep_requests,
    compute_measures,
    compute_sweep_measures,
)
from harness.task_api.task import Stage
from ledgers.journal import RowRange

type Backends = ModelPool[Any]


class RowBatch:
    """The rows `row_range` of `stage`, with an object for each row, request and reading."""

    def __init__(
        self, stage: Stage, row_range: RowRange, context: Context, models: Backends
    ) -> None:
        self.stage, self.row_range, self.context, self.models = stage, row_range, context, models
        self._rows = list(context.iter_rows(stage, row_range.start, row_range.stop))
        self._requests = [build_row_requests(stage, row, context, models) for row in self._rows]
        self._readings: list[list[Reading]] = []

    def execute(self) -> None:
        """Run the batch's requests through their models."""
        requests = [request for row_requests in self._requests for request in row_requests]
        by_model: dict[str, list[Request]] = defaultdict(list)
        for request in requests:
            by_model[request.model].append(request)
        readings = {name: iter(self._read(group)) for name, group in by_model.items()}
        self._readings = [[next(readings[r.model]) for r in row] for row in self._requests]

    def encode(self) -> Part:
        """Return the part that holds the executed batch."""
        values = [
            compute_measures(self.stage, row, readings, self.context)
            for row, readings in zip(self._rows, self._readings, strict=True)
        ]
        measures = np.array(values, dtype=np.float64).reshape(len(values), -1)
        instances = self.context.results.build_instances(self.stage, self.row_range, measures)
        return encode_row_part(
            self.row_range, instances, self._requests, self._readings, self.stage.keep
        )

    def _read(self, requests: Sequence[Request]) -> list[Reading]:
        for request in {request.adapter: request for request in requests}.values():
            backend: InferenceBackend = self.models.get_backend_for(
                request, self.context.get_adapter_files
            )
        return backend.read(requests)


class SweepBatch:
    """The rows `row_range` of `stage`, as arrays for each item. `stage` has an array form."""

    def __init__(
        self, stage: Stage, row_range: RowRange, context: Context, models: Backends
    ) -> None:
        self.stage, self.row_range, self.context, self.models = stage, row_range, context, models
        self._rows = list(context.iter_item_rows(stage, row_range.start, row_range.stop))
        self._requests = [build_sweep_requests(stage, rows, context, models) for rows in self._rows]
        self._readings: list[SweepReadings] = []

    def execute(self) -> None:
        """Run the batch's sweeps through the main model."""
        backend: InferenceBackend = self.models.get_backend(MAIN)
        sweeps = [sweep for requests in self._requests for sweep in requests.sweeps]
        tables = iter(backend.read_sweeps(sweeps) if sweeps else ())
        self._readings = [
            SweepReadings(requests.mask, list(islice(tables, len(requests.sweeps))))
            for requests in self._requests
        ]

    def encode(self) -> Part:
        """Return the part that holds the executed batch."""
        measures = np.concatenate(
            [
                compute_sweep_measures(self.stage, rows, readings, self.context)
                for rows, readings in zip(self._rows, self._readings, strict=True)
            ]
        )
        instances = self.context.results.build_instances(self.stage, self.row_range, measures)
        return encode_sweep_part(self.row_range, instances, self._requests, self._readings)


type Batch = RowBatch | SweepBatch


def prepare_batch(stage: Stage, row_range: RowRange, context: Context, models: Backends) -> Batch:
    """Return the batch of the rows `row_range` of `stage`, with its requests built."""
    return (SweepBatch if stage.sweep else RowBatch)(stage, row_range, context, models)


def split_into_batches(
    stage: Stage, row_range: RowRange, context: Context, models: Backends
) -> Iterator[RowRange]:
    """Yield the batches of `row_range`. Boundaries count from the first row of `stage`."""
    size = _get_batch_size(stage, context, models)
    for start in range(row_range.start - row_range.start % size, row_range.stop, size):
        yield RowRange(stage.name, max(start, row_range.start), min(start + size, row_range.stop))


def compute_batch_part(stage: Stage, row: int, context: Context, models: Backends) -> Part:
    """Execute the batch of `stage` that holds `row` as a run does, and return its part."""
    size = _get_batch_size(stage, context, models)
    start = row - row % size
    row_range = RowRange(stage.name, start, min(start + size, context.results.count_rows(stage)))
    batch = prepare_batch(stage, row_range, context, models)
    batch.execute()
    return batch.encode()


def _get_batch_size(stage: Stage, context: Context, models: Backends) -> int:
    """Return the rows of one backend call, which depend only on the lock and the device."""
    backend: InferenceBackend = models.get_backend(MAIN)
    locked_size = context.design.stages[stage.name].batch or context.results.count_rows(stage) or 1
    # Kept arrays stay in memory until they are written, so their batches stay small.
    return locked_size if stage.keep else locked_size * backend.batches_at_once
