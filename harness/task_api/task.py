"""The task interface: stages that turn rows into requests, and readings into measures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from harness.spec.items import Table
from harness.spec.layout import StageLayout
from harness.spec.models import ModelKind
from harness.spec.requests import Reading, Request, Training
from harness.spec.rows import Row
from harness.task_api.sweep_functions import SweepFunctions
from ledgers.tables import Arrays

if TYPE_CHECKING:  # A dataclass would load a lazy import that its fields name.
    from harness.task_api.context import Context

BATCH_ROWS = 2048
BATCH_ITEMS = 64


def _build_no_requests(row: Row, context: Context) -> Sequence[Request]:
    return ()


def _compute_no_measures(
    row: Row, readings: Sequence[Reading], context: Context
) -> dict[str, float]:
    return {}


@dataclass(frozen=True, kw_only=True)
class Stage(StageLayout):
    """A stage's layout with its functions, each of which must be deterministic.

    requests: returns the requests of a row
    measure:  returns the row's measures, with None where one is undefined. If it uses no
              tokenizer and only kept arrays, it can be audited without the model.
    keep:     whether the readings' arrays are stored in the ledger, for a fit or a later stage
    fit:      returns arrays to store, once the stage's rows are complete
    work:     the approximate prompt count and further token count of a row, for cost estimates
    train:    returns the adapters to train, once the stage's rows are complete
    sweep:    the array form of `requests` and `measure`; see `from_sweep`
    """

    requests: Callable[[Row, Context], Sequence[Request]] = _build_no_requests
    measure: Callable[[Row, Sequence[Reading], Context], Mapping[str, float | None]] = (
        _compute_no_measures
    )
    keep: bool = False
    fit: Callable[[Context], Arrays] | None = None
    train: Callable[[Context], Sequence[Training]] | None = None
    work: tuple[float, float] = (1, 0)
    sweep: SweepFunctions | None = None

    @classmethod
    def from_sweep(cls, sweep: SweepFunctions, **options: Any) -> Stage:
        """Return the stage whose grid and functions come from `sweep`, with other `options`."""
        return cls(
            grid=sweep.grid,
            requests=sweep.build_row_requests,
            measure=sweep.measure_row,
            sweep=sweep,
            **options,
        )

    @property
    def reads_a_model(self) -> bool:
        """Return whether the stage has a `requests` function."""
        return self.requests is not _build_no_requests

    def to_layout(self, batch_rows: int | None) -> StageLayout:
        """Return the stage as a lock stores it, with batches of `batch_rows` rows.

        By default a batch holds whole items, since their conditions share a prompt.
        """
        whole_items = min(BATCH_ROWS // max(self.grid.size, 1), BATCH_ITEMS) * self.grid.size
        values = {field.name: getattr(self, field.name) for field in fields(StageLayout)}
        batch = batch_rows or self.batch or whole_items or BATCH_ROWS
        return replace(StageLayout(**values), batch=batch)


class Task:
    """An experiment. It uses no torch and reads no file, and its layout needs no model.

    schema:   JSON Schema for each of its own keys in the plan, with any default
    required: those of its keys that a plan must give
    fields:   the columns that it reads from each item, which the plan's `fields` may rename
    models:   the kind of each model that it reads, by its name under `models`
    adapters: the names that it needs under `adapters`
    trains_adapters: its adapters come from the record, and the plan may name none
    """

    schema: ClassVar[Mapping[str, Any]] = {}
    required: ClassVar[tuple[str, ...]] = ()
    fields: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    trains_adapters = False

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        """Store `settings` and `tables`. A subclass raises InputError if they are invalid."""
        self.settings, self.tables = settings, tables
        self.models: Mapping[str, ModelKind] = {}

    def stages(self) -> Sequence[Stage]:
        """Return the stages, in the order in which they run."""
        raise NotImplementedError("A task needs a `stages` method.")

    def list_templates(self) -> Sequence[str]:
        """Return the prompt templates, so that `check` can refuse a slot that stays unfilled."""
        return ()

    def check(self, context: Context) -> None:
        """Raise InputError if the settings do not suit the models of `context`."""

    def get_earlier_runs(self) -> Sequence[str]:
        """Return the runs that must be sealed first, which `context.run` can then read."""
        return self.get_fit_source_runs()

    def get_fit_source_runs(self) -> Sequence[str]:
        """Return the earlier runs whose fits it applies. Their fit items are never tested."""
        return [run] if (run := self.settings.get("fit", {}).get("run")) else []

    def check_earlier(self, name: str, task: Task | None) -> None:
        """Raise InputError if the earlier run `name`, with `task`, lacks a needed result."""

    def is_cross_fitted(self) -> bool:
        """Return whether tested items are also training items, which widens the intervals."""
        return "folds" in self.settings.get("fit", {})
