"""Re-execute sampled batches with the engine, and require the stored bits.

This applies only to attempts that name this machine's device, libraries and engine source. It
complements the plain reference, which would notice a fault of the engine itself.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import numpy as np

from harness.results.decoding import TokenRows
from harness.results.encoding import Part
from harness.spec.requests import Tokens
from ledgers.errors import RecordError
from prereg.audit.environment import is_same_build
from prereg.audit.model_files import ModelFinder
from prereg.study.history import History
from replay.attempt import AttemptReplay
from replay.measures import compare_measures
from replay.sampling import RowKey
lazy from harness.engine import Engine
lazy from harness.runner.batches import compute_batch_part

# One batch is re-executed for this many sampled rows.
ROWS_PER_BATCH = 200


def check_exact_batches(
    history: History,
    replays: dict[int, AttemptReplay],
    finder: ModelFinder,
    rows: Sequence[RowKey],
    progress: Callable[[str, int, int], None],
    every_batch: bool,
) -> int:
    """Re-execute the batches of a few of `rows`, or with `every_batch` of all of them.

    Return the number of batches.

    Raises:
        RecordError: if a stored reading differs in any bit from the engine's.
    """
    numbers = {n for n, replay in replays.items() if is_same_build(history, replay.results.attempt)}
    selected = [r for r in rows if r[0] in numbers and replays[r[0]].stages[r[1]].reads_a_model]
    if not every_batch:
        count = min(math.ceil(len(rows) / ROWS_PER_BATCH), len(selected))
        selected = random.SystemRandom().sample(selected, count)
    batch_count = done = 0
    for number, attempt_rows in groupby(sorted(selected), key=lambda row: row[0]):
        replay, executed = replays[number], None
        engines = finder.create_pool(history.get_run(replay.results.attempt), Engine)
        for _, name, row in attempt_rows:
            if not (executed and executed.stage == name and row < executed.stop):
                progress("exact batches", done, len(selected))
                part = compute_batch_part(replay.stages[name], row, replay.stored_context, engines)
                _compare_part(part, replay)
                executed, batch_count = part.row_range, batch_count + 1
            done += 1
        progress("exact batches", done, len(selected))
    return batch_count


def _compare_part(part: Part, replay: AttemptReplay) -> None:
    results, row_range = replay.results, part.row_range
    stage, tokens = replay.stages[row_range.stage], TokenRows(part.tokens)
    for row in range(row_range.start, row_range.stop):
        readings = results.readings(stage, row)
        stored = ((index, t) for index, r in enumerate(readings) for t in r.sequences)
        has_same_arrays = all(
            np.array_equal(array, part.arrays.get(f"{row}/{index}/{name}", ()), equal_nan=True)
            for index, reading in enumerate(readings)
            for name, array in reading.arrays.items()
        )
        if not has_same_arrays or _to_bits(stored) != _to_bits(tokens.iter_sequences(row)):
            raise RecordError(
                f"{results.get_part_path(results.find_part(stage, row))}, row {row} differs from "
                "what the engine returns, although the record names this machine's device, "
                "libraries and engine, which should give equal bits."
            )
    if stage.measures:
        values = np.column_stack([part.instances[name].to_numpy() for name in stage.measures])
        compare_measures(stage, row_range.start, values, replay.stored_context)


def _to_bits(sequences: Iterable[tuple[int, Tokens]]) -> list[tuple[object, ...]]:
    return [(request, t.table.tobytes(), t.stop, t.text) for request, t in sequences]
