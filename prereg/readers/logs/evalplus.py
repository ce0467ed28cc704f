"""The `*_eval_results.json` file of EvalPlus. It names no model and no start, so it is a table."""

import math
from dataclasses import replace

from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, wrap_objects
from prereg.readers.rows import RowSource, build_locator

_REPORTED_SAMPLE_COUNTS = (1, 10, 100)


def matches_file(file: InputFile) -> bool:
    """Return whether `file` holds EvalPlus's results."""
    return file.has_keys("date", "hash", "eval")


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each `task_id`, with the pass@k estimates that EvalPlus averages.

    Tasks can have different numbers of samples, so a mean over samples is not its score.
    """
    tasks = file.document["eval"]
    min_sample_count = min(map(len, tasks.values()))
    has_plus = all(sample["plus_status"] for samples in tasks.values() for sample in samples)
    # A sample passes the extended suite only if it also passes the base tests.
    suites: dict[str, tuple[str, ...]] = {"base": ("base_status",)}
    if has_plus:
        suites = {"plus": ("base_status", "plus_status"), **suites}
    rows = [
        {"task_id": task_id}
        | {
            f"{suite}_pass_at_{k}": _estimate_pass_at_k(samples, keys, k)
            for suite, keys in suites.items()
            for k in _REPORTED_SAMPLE_COUNTS
            if k <= min_sample_count
        }
        for task_id, samples in tasks.items()
    ]
    source = wrap_objects(rows, file.name, build_locator(f"{file.name}, task", list(tasks)))
    return replace(source, id_column="task_id", measures=source.columns[1:])


def _estimate_pass_at_k(samples: list[JsonObject], status_keys: tuple[str, ...], k: int) -> float:
    failure_count = sum(any(sample[key] != "pass" for key in status_keys) for sample in samples)
    return 1 - math.comb(failure_count, k) / math.comb(len(samples), k)
