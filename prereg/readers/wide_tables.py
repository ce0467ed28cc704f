"""Tables with one column for each level of a factor, such as one column for each model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from harness.errors import InputError
from harness.spec.layout import Level
from prereg.readers.rows import Batch, RowSource, normalize_header

_SEPARATOR = r"[\s_.:/-]+"


def unpivot_rows(
    source: RowSource, factors: Mapping[str, Sequence[Level]], measures: Sequence[str]
) -> RowSource:
    """Return `source` with one row for each level, if a factor's levels are in its column names.

    A column is named after a level and a measure in either order, as in `acc_base`, `base.acc` or
    `acc (base)`. With one measure, the level alone is enough. Any other source is returned as is.

    Args:
        factors: The levels of each factor that the caller has no value for.
        measures: The measures of the run.

    Raises:
        InputError: Two columns match the same level and measure.
    """
    if any(measure in source.columns for measure in measures):
        return source
    for factor, levels in factors.items():
        if factor not in source.columns:
            headers = {level: _match_headers(source, str(level), measures) for level in levels}
            if any(headers.values()):
                complete = {level: names for level, names in headers.items() if names}
                return _stack_levels(source, factor, complete, measures)
    return source


def _match_headers(source: RowSource, level: str, measures: Sequence[str]) -> dict[str, str]:
    """Map each of `measures` to its column for `level`. The result is empty if one has none."""
    headers = {}
    for measure in measures:
        level_text, measure_text = (re.escape(normalize_header(text)) for text in (level, measure))
        pattern = (
            rf"{level_text}{_SEPARATOR}{measure_text}|{measure_text}{_SEPARATOR}{level_text}"
            rf"|{measure_text}\s*[(\[]{level_text}[)\]]|{level_text}\s*[(\[]{measure_text}[)\]]"
        )
        matches = [name for name in source.columns if re.fullmatch(pattern, name, re.IGNORECASE)]
        if not matches and len(measures) == 1:
            matches = [
                name for name in source.columns if re.fullmatch(level_text, name, re.IGNORECASE)
            ]
        if len(matches) > 1:
            raise InputError(
                f'{source.name}: both "{matches[0]}" and "{matches[1]}" could hold "{measure}" '
                f'for the level "{level}". Keep or rename one.'
            )
        if not matches:
            return {}
        headers[measure] = matches[0]
    return headers


def _stack_levels(
    source: RowSource,
    factor: str,
    headers: Mapping[Level, Mapping[str, str]],
    measures: Sequence[str],
) -> RowSource:
    wide_columns = [header for names in headers.values() for header in names.values()]
    shared_columns = [column for column in source.columns if column not in wide_columns]

    def read_batches(columns: Sequence[str]) -> Iterator[Batch]:
        selected = [column for column in columns if column in shared_columns]
        for batch in source.iter_batches([*selected, *wide_columns]):
            for level, names in headers.items():
                arrays = {column: batch.arrays[column] for column in selected}
                arrays[factor] = pa.repeat(level, len(batch))
                arrays |= {measure: batch.arrays[header] for measure, header in names.items()}
                yield _label_batch(replace(batch, arrays=arrays), f"{factor}={level}")

    return replace(source, columns=(*shared_columns, factor, *measures), read=read_batches)


def _label_batch(batch: Batch, label: str) -> Batch:
    return replace(batch, locate=lambda index: f"{batch.locate(index)}, {label}")
