"""Run a task's stages into a ledger. The lock fixes each batch, so a resumed run is identical."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import zip_longest

import pyarrow as pa

from harness.results.encoding import Part
from harness.runner.batches import Backends, Batch, prepare_batch, split_into_batches
from harness.runner.gc_threshold import raise_gc_threshold
from harness.runner.process_group import ProcessGroup
from harness.spec.models import MAIN
from harness.spec.requests import Training
from harness.task_api.context import Context
from harness.task_api.task import Stage, Task
from ledgers.journal import Event, RowRange
from ledgers.paths import get_adapter_paths, get_fit_path, get_part_path
from ledgers.tables import serialize_arrays, serialize_table
from ledgers.writer import Writer
lazy from harness.models.training import train_adapter

MAX_PART_SECONDS = 120
MAX_PART_BYTES = 2**26


@dataclass
class PartBuffer:
    """Adjacent batches that become one part. Parts grow with elapsed time, so a run has few."""

    parts: list[Part] = field(default_factory=list)
    byte_count: int = 0
    start_time: float = field(default_factory=time.monotonic)
    flush_time: float = field(default_factory=time.monotonic)

    def add(self, part: Part) -> None:
        """Append `part`, whose rows follow those of the buffered parts."""
        self.parts.append(part)
        self.byte_count += part.instances.nbytes + part.tokens.nbytes
        self.byte_count += sum(array.nbytes for array in part.arrays.values())

    def is_due(self) -> bool:
        """Return whether the buffered parts are old or large enough to be written."""
        now = time.monotonic()
        interval = min((now - self.start_time) / 4, MAX_PART_SECONDS)
        return now - self.flush_time >= interval or self.byte_count > MAX_PART_BYTES

    def take(self) -> list[Part]:
        """Return the buffered parts, and empty the buffer."""
        parts, self.parts, self.byte_count, self.flush_time = self.parts, [], 0, time.monotonic()
        return parts


@dataclass(frozen=True)
class Runner:
    """Runs `task` as one rank of `process_group`.

    `progress` receives a stage's name, its finished rows and its total rows. `halt` returns the
    reason for ending the run early, if there is one.
    """

    task: Task
    context: Context
    models: Backends
    writer: Writer
    process_group: ProcessGroup
    progress: Callable[[str, int, int], None]
    halt: Callable[[], str | None]

    def run(self) -> str | None:
        """Write every missing row, fit and adapter, or return the reason that `halt` gives."""
        attempt = self.context.results.attempt
        for stage in self.task.stages():
            self._run_stage(stage)
            self._synchronize()
            if reason := self.halt():
                return reason
            if stage.fit and stage.name not in attempt.fitted and self.process_group.is_leader:
                content = serialize_arrays(stage.fit(self.context))
                event = Event("fit", attempt=attempt.number, stage=stage.name)
                self.writer.commit(event, [(get_fit_path(attempt.directory, stage.name), content)])
            if stage.train:
                self._train_adapters(stage.name, stage.train(self.context))
        return None

    def _train_adapters(self, stage: str, trainings: Sequence[Training]) -> None:
        """Commit each adapter's checkpoints together, so a resumed run has all or none of them."""
        self._synchronize()
        results, model = self.context.results, self.models.get_backend(MAIN).model
        missing = [t for t in trainings if not results.has_adapter(t.checkpoints[0])]
        local_trainings = self.process_group.select_shard(missing)
        for index, training in enumerate(local_trainings):
            self.progress("adapters", index, len(local_trainings))
            files: list[tuple[str, bytes]] = []
            for name, contents in zip(
                training.checkpoints, train_adapter(model, training), strict=True
            ):
                paths = get_adapter_paths(results.attempt.directory, name)
                files += zip(paths, contents, strict=True)
            self.writer.commit(Event("train", attempt=results.attempt.number, stage=stage), files)
            self.progress("adapters", index + 1, len(local_trainings))

    def _synchronize(self) -> None:
        """Give every rank the same view of the record."""
        self.process_group.wait_at_barrier()
        self.writer.record.load_new_entries()
        self.process_group.wait_at_barrier()

    def _run_stage(self, stage: Stage) -> None:
        """Write this rank's share of the missing rows of `stage`."""
        self._synchronize()
        missing_ranges = self.context.results.find_missing_ranges(stage)
        row_ranges = [
            row_range
            for missing in missing_ranges
            for row_range in split_into_batches(stage, missing, self.context, self.models)
        ]
        buffer = PartBuffer()
        try:
            with raise_gc_threshold():
                self._run_batches(stage, self.process_group.select_shard(row_ranges), buffer)
        finally:
            # After an error or an interrupt, the batches that had finished are still written.
            if buffer.parts:
                self._commit(buffer.take())

    def _run_batches(
        self, stage: Stage, row_ranges: Sequence[RowRange], buffer: PartBuffer
    ) -> None:
        """Run `row_ranges`. Meanwhile a thread writes the previous batch and builds the next."""
        total_rows = self.context.results.count_rows(stage)
        finished_rows = total_rows - sum(rows.stop - rows.start for rows in row_ranges)
        self.progress(stage.name, finished_rows, total_rows)
        if not row_ranges:
            return

        def write_batch(batch: Batch, ends_part: bool) -> str | None:
            buffer.add(batch.encode())
            if not (ends_part or buffer.is_due()):
                return None
            self._commit(buffer.take())
            return self.halt()

        with ThreadPoolExecutor(1) as io_executor:

            def submit_preparation(row_range: RowRange) -> Future[Batch]:
                return io_executor.submit(
                    prepare_batch, stage, row_range, self.context, self.models
                )

            batch_future = submit_preparation(row_ranges[0])
            write_future = io_executor.submit(self.halt)
            for row_range, next_range in zip_longest(row_ranges, row_ranges[1:]):
                batch = batch_future.result()
                if next_range:
                    batch_future = submit_preparation(next_range)
                batch.execute()
                if write_future.result():
                    break
                ends_part = next_range is None or next_range.start != row_range.stop
                write_future = io_executor.submit(write_batch, batch, ends_part)
                finished_rows += row_range.stop - row_range.start
                self.progress(stage.name, finished_rows, total_rows)
            write_future.result()

    def _commit(self, parts: list[Part]) -> None:
        attempt, first_range = self.context.results.attempt, parts[0].row_range
        row_range = RowRange(first_range.stage, first_range.start, parts[-1].row_range.stop)
        instances = pa.concat_tables(part.instances for part in parts).unify_dictionaries()
        tokens = pa.concat_tables(part.tokens for part in parts)
        files = [
            (get_part_path(attempt.directory, row_range, "instances"), serialize_table(instances)),
            (get_part_path(attempt.directory, row_range, "tokens"), serialize_table(tokens)),
        ]
        if arrays := {name: array for part in parts for name, array in part.arrays.items()}:
            path = get_part_path(attempt.directory, row_range, "arrays")
            files.append((path, serialize_arrays(arrays)))
        self.writer.commit(Event("part", attempt=attempt.number, spans=(row_range,)), files)
