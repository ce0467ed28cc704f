"""Call a stage's functions, and validate their results against what the stage declares."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.models.pool import PrompterPool
from harness.models.validation import validate_request
from harness.spec.items import Item
from harness.spec.requests import Reading, Request
from harness.spec.rows import ItemRows, Row
from harness.spec.sweeps import SweepReadings, SweepRequests
from harness.task_api.context import Context
from harness.task_api.task import Stage


def build_row_requests(
    stage: Stage, row: Row, context: Context, models: PrompterPool
) -> Sequence[Request]:
    """Return the requests of `row`.

    Raises:
        InputError: naming the row's item, if the task or one of `models` rejects a request.
    """
    with _add_item_to_errors(row.item):
        requests = stage.requests(row, context)
        if not isinstance(requests, Sequence) or not all(isinstance(r, Request) for r in requests):
            raise InputError(
                f'`requests` of the stage "{stage.name}" returned {repr(requests)[:40]}, expected '
                "a list of prereg.Request."
            )
        for request in requests:
            validate_request(request, models.prompter(request.model))
    return requests


def build_sweep_requests(
    stage: Stage, rows: ItemRows, context: Context, models: PrompterPool
) -> SweepRequests:
    """Return the requests of `rows`, from the array form of `stage`.

    Raises:
        InputError: naming the item, if the task or one of `models` rejects a request.
    """
    assert stage.sweep is not None
    with _add_item_to_errors(rows.item):
        requests = stage.sweep.build_requests(rows, context)
        for sweep in requests.sweeps:
            validate_request(sweep.request, models.prompter(sweep.request.model))
    return requests


def compute_measures(
    stage: Stage, row: Row, readings: Sequence[Reading], context: Context
) -> list[float | None]:
    """Return the measures of `row` from its `readings`, in the order of `stage.measures`.

    Raises:
        InputError: if the task returns other measures than the stage declares, or no numbers.
    """
    values = _list_declared_measures(stage, stage.measure(row, readings, context))
    try:
        return [None if value is None else float(value) for value in values]
    except TypeError, ValueError:
        raise row.item.error(
            f'the stage "{stage.name}" returned {values!r:.80} for the measures '
            f"{list(stage.measures)}, expected a number or None for each."
        ) from None


def compute_sweep_measures(
    stage: Stage, rows: ItemRows, readings: SweepReadings, context: Context
) -> NDArray[np.float64]:
    """Return rows x measures, from the array form of `stage`. NaN means undefined."""
    assert stage.sweep is not None
    columns = _list_declared_measures(stage, stage.sweep.measure(rows, readings, context))
    return np.array(columns, dtype=np.float64).T


def _list_declared_measures(stage: Stage, values: Mapping[str, Any]) -> list[Any]:
    if len(values) != len(stage.measures) or not all(map(values.__contains__, stage.measures)):
        raise InputError(
            f'The stage "{stage.name}" declares the measures {sorted(stage.measures)}, '
            f"and returned {sorted(values)}."
        )
    return [values[name] for name in stage.measures]


@contextmanager
def _add_item_to_errors(item: Item) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise item.error(str(error).removeprefix(str(item.error("")))) from None
