"""The positions and the shape of captured states, for both paths."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.engine.batches import ReadingBatch, RequestBatch
from harness.spec.requests import Request, Vectors, resolve_positions


def resolve_captures(request: Request) -> Sequence[int]:
    """Return the positions that `request` captures in its prompt and its one continuation."""
    if not request.capture:
        return ()
    continuation_length = len(request.score[0]) if request.captures_continuation else 0
    return resolve_positions(request.capture_positions, len(request.prompt), continuation_length)


def reshape_captured(request: Request, rows: Vectors) -> Vectors:
    """Return `rows`, one for each captured layer and position, in the shape of a reading."""
    if request.capture_positions == "last":
        return rows
    layer_count = len(request.capture)
    return rows.reshape(layer_count, len(rows) // layer_count, rows.shape[1])


def read_with_generated_captures(
    read_batch: Callable[[RequestBatch], ReadingBatch], batch: RequestBatch
) -> ReadingBatch:
    """Generate for `batch`, then teacher-force each response to capture its states."""
    uncaptured = [replace(template, capture=()) for template in batch.templates]
    readings = read_batch(replace(batch, templates=uncaptured))
    teacher_forced = [
        replace(request, generate=None, score=(reading.sequences[len(request.score)].ids,))
        for request, reading in zip(batch, readings, strict=True)
    ]
    return replace(readings, arrays=read_batch(RequestBatch.from_requests(teacher_forced)).arrays)
