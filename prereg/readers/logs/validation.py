"""Checks that all logs share: the start time, the structure, completeness and reported scores."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from itertools import islice
from typing import Any

from harness.errors import InputError
from prereg.readers.rows import Batch, RowSource

UNKNOWN_START = "its start time is unknown"
VALUE_SUFFIX = ".value"

_EARLIEST_TIME_ZONE = timezone(timedelta(hours=14))
_MAX_LISTED_IDS = 20
_RELATIVE_TOLERANCE = 1e-6


def parse_earliest_time(timestamp: str) -> datetime:
    """Parse the ISO `timestamp`. Without a time zone, return the earliest instant it can mean."""
    time = datetime.fromisoformat(timestamp)
    return time.replace(tzinfo=time.tzinfo or _EARLIEST_TIME_ZONE).astimezone(UTC)


def parse_file_name_time(timestamp: str) -> datetime:
    """Parse a local `timestamp` such as 2026-03-02T15-00-00.1, as `parse_earliest_time` does."""
    day, time = timestamp.split("T")
    return parse_earliest_time(f"{day}T{time.replace('-', ':')}")


def create_incomplete_error(name: str, cause: str, ids: Iterable[object] = ()) -> InputError:
    """Return the error for the log `name`, with `cause` and the first of the affected `ids`."""
    labels = [str(item_id) for item_id in islice(ids, _MAX_LISTED_IDS + 1)]
    if labels:
        cause += f": {', '.join(labels[:_MAX_LISTED_IDS])}"
    if len(labels) > _MAX_LISTED_IDS:
        cause += " and more"
    return InputError(
        f"{name} is incomplete: {cause}. Finish or repeat the evaluation, and import its full log."
    )


@contextmanager
def translate_log_errors(tool: str, name: str) -> Iterator[None]:
    """Raise `InputError` if the log `name` has other fields or types than `tool` writes."""
    try:
        yield
    except UnicodeError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = f"no field {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{name} does not have the structure that {tool} writes ({cause}). "
            "Import the log unedited."
        ) from None


def to_score(value: Any) -> float | None:
    """Convert a number, a truth value or the text of either to a finite float, or return None."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    with suppress(TypeError, ValueError):
        if math.isfinite(score := float(value)):
            return score
    return None


def compute_mean(values: Iterable[Any]) -> float | None:
    """Return the mean of the `values` that `to_score` converts, or None if there are none."""
    scores = [score for score in map(to_score, values) if score is not None]
    return statistics.fmean(scores) if scores else None


def describe_mismatch(actual: float | None, reported: Any) -> str | None:
    """Describe how the rows' score `actual` differs from the tool's `reported` score.

    Returns None if they agree, or if either is not a number.
    """
    expected = to_score(reported)
    if actual is None or expected is None:
        return None
    if math.isclose(actual, expected, rel_tol=_RELATIVE_TOLERANCE, abs_tol=1e-9):
        return None
    return f"averages {actual:.7g} over the rows, but the tool reported {expected:.7g}."


def format_edit_error(mismatch: str) -> str:
    """Return the column error for `mismatch`, in a metric that the tool aggregates by its mean."""
    return f"{mismatch} Rows were edited or removed. Import the log as the tool wrote it."


def format_aggregation_error(problem: str, column: str) -> str:
    """Return the column error for `problem`, in a metric that may have another aggregation."""
    return (
        f"{problem} Its score is not a mean of per-item values, or the log was edited. "
        f'To test the per-item values anyway, use the measure "{column}{VALUE_SUFFIX}".'
    )


def add_value_columns(source: RowSource, names: Sequence[str]) -> RowSource:
    """Add each of `names` of the form METRIC.value: the metric's rows, with no score check."""
    metrics = {
        f"{metric}{VALUE_SUFFIX}": metric for metric in (*source.measures, *source.column_errors)
    }
    aliases = {
        name: metrics[name] for name in names if name in metrics and name not in source.columns
    }

    def read_batches(columns: Sequence[str]) -> Iterator[Batch]:
        headers = {column: aliases.get(column, column) for column in columns}
        for batch in source.read(list(dict.fromkeys(headers.values()))):
            yield replace(batch, arrays={k: batch.arrays[header] for k, header in headers.items()})

    return replace(source, columns=(*source.columns, *aliases), read=read_batches)
