"""Parse and validate the values of one measure, as the locked run declares it."""

from collections.abc import Iterator

import numpy as np

from harness.errors import InputError
from prereg import readers
from prereg.analysis.columns import Mask
from prereg.analysis.derived import COUNTING_OPERATIONS, parse_labels, transform_values
from prereg.study.locks import Run
from stats.sample import Floats


def parse_measure(batch: readers.Batch, run: Run, measure: str, allow_missing: bool) -> Floats:
    """Return the column `measure` of `batch`. A label becomes its index in `run.labels`.

    Raises:
        InputError: a value is missing without `allow_missing`, is outside its range, or is no
            valid input of a measure that `run` derives from it.
    """
    if measure in run.labels:
        values = _parse_labels(batch, measure, run.labels[measure], allow_missing)
    else:
        values = batch.get_numbers(measure, allow_missing=allow_missing)
    _check_values(batch, run, measure, values)
    return values


def _check_values(batch: readers.Batch, run: Run, measure: str, values: Floats) -> None:
    """Validate the `values` of `measure`, and of each measure derived from it row by row."""
    labels = run.labels.get(measure, ())
    for is_invalid, expected, key in () if labels else _iter_constraints(run, measure, values):
        if (is_invalid := is_invalid & ~np.isnan(values)).any():
            index = int(np.argmax(is_invalid))
            raise InputError(
                f'{batch.locate(index)}: "{measure}" is {values[index]:g}, expected {expected}. '
                f"Correct the value, or amend `{key}`."
            )
    for name, derivation in run.derived.items():
        if derivation.measure == measure and not derivation.over:
            _check_values(batch, run, name, transform_values(derivation, values, labels))


def _iter_constraints(run: Run, measure: str, values: Floats) -> Iterator[tuple[Mask, str, str]]:
    """Yield which `values` break each constraint, what it expects, and its plan key."""
    low, high = run.ranges.get(measure, (None, None))
    if low is not None:
        yield values < low, f"at least {low:g}", "ranges"
    if high is not None:
        yield values > high, f"at most {high:g}", "ranges"
    for derivation in (d for d in run.derived.values() if d.measure == measure):
        if derivation.operation in COUNTING_OPERATIONS:
            yield ~np.isin(values, (0, 1)), f"0 or 1 for {derivation.operation}", "derive"
        elif not derivation.over:
            labels = ", ".join(derivation.values)
            expected = f"one of {labels}" if labels else "a number above 0 for log"
            yield np.isnan(transform_values(derivation, values)), expected, "derive"


def _parse_labels(
    batch: readers.Batch, measure: str, labels: tuple[str, ...], allow_missing: bool
) -> Floats:
    codes, texts = batch.get_codes(measure, parse_labels(labels)), batch.get_texts(measure)
    is_invalid = codes < 0
    if allow_missing:
        is_invalid &= np.asarray(texts.is_valid())
    if is_invalid.any():
        index = int(np.argmax(is_invalid))
        raise InputError(
            f'{batch.locate(index)}: "{measure}" is "{(texts[index].as_py() or "")[:60]}", '
            f"expected one of {', '.join(labels)}. Correct the value, or amend `derive`."
        )
    return np.where(codes < 0, np.nan, codes)
