"""A lock: the plan with every default filled in, every cell expanded and every input hashed."""

import datetime
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import msgspec

from harness.spec.layout import ITEMS, Level, StageLayout
from harness.spec.models import ModelKind
from ledgers.canonical_json import compute_digest
from stats.sample import Alternative

MAX_CELLS = 100_000


@dataclass(frozen=True)
class ValueFilter:
    """Values that are none of `excluded`, and lie strictly between the bounds that are given."""

    excluded: tuple[Level, ...] = ()
    above: float | None = None
    below: float | None = None


type Selector = Level | tuple[Level, ...] | ValueFilter
type Selection = dict[str, Selector]


@dataclass(frozen=True)
class StoredFile:
    """A file of the study that the record holds a copy of."""

    name: str
    sha256: str

    @property
    def stored(self) -> str:
        return f"data/{self.sha256}{PurePosixPath(self.name).suffix.lower()}"


@dataclass(frozen=True)
class DataFile(StoredFile):
    id: tuple[str, ...]
    cluster: tuple[str, ...]
    content: tuple[str, ...] | None
    encoding: str
    delimiter: str | None
    decimal: str
    sources: str | None = None
    rows_at: str | None = None


@dataclass(frozen=True)
class Weights:
    """`name` is a hub name, or a directory's base name. `commit` pins the hub's state."""

    name: str
    hub: bool
    revision: str | None
    subfolder: str | None
    commit: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    chat_template: bool = False
    # True if `files` are exactly those that can change an output. Format 1 listed them by suffix.
    exact_files: bool = False


@dataclass(frozen=True)
class Model:
    weights: Weights
    kind: ModelKind
    dtype: str
    chat: bool
    date: datetime.date
    template_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StopRule:
    measure: str
    where: Selection
    for_each: tuple[str, ...]
    above: float


@dataclass(frozen=True)
class Expectation:
    """The `metadata` that a log must have, if its levels and subtask match `where`."""

    where: dict[str, Level]
    metadata: dict[str, Level]


@dataclass(frozen=True)
class SubtaskOptions:
    """The column that holds each measure in one subtask's log, and the filter to read."""

    columns: dict[str, str]
    filter: str | None


@dataclass(frozen=True)
class Command:
    """The unexpanded `arguments` of a program, and the dialect of the tables that it writes."""

    arguments: tuple[str, ...]
    for_each: tuple[str, ...]
    files: tuple[StoredFile, ...]
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str = "."
    rows_at: str | None = None


type Operation = Literal[
    "log", "map", "pass_at", "at_least", "max", "min", "mean", "median", "majority"
]


@dataclass(frozen=True)
class Derivation:
    """A column that is computed from `measure`, which may also be an attribute.

    over:   the factor that a reduction removes
    count:  the k of `pass_at` and `at_least`
    values: the number that a `map` gives each label
    """

    operation: Operation
    measure: str
    over: str | None = None
    count: Annotated[int, msgspec.Meta(ge=1)] | None = None
    values: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """set_aside: the ids that a study leaves out, and the only ones that a pilot uses
    fit_items: the ids that fit and are never tested, where the task splits them so
    """

    task: str
    tables: dict[str, DataFile]
    stages: tuple[StageLayout, ...]
    set_aside: tuple[str, ...] = ()
    fit_items: tuple[str, ...] | None = None
    stop_if: StopRule | None = None
    stacks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    task_file: StoredFile | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)
    adapters: dict[str, Weights] = field(default_factory=dict)
    after: tuple[str, ...] = ()
    cross_fitted: bool = False
    expect: tuple[Expectation, ...] = ()
    subtasks: dict[str, SubtaskOptions] = field(default_factory=dict)
    command: Command | None = None
    ranges: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    derived: dict[str, Derivation] = field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    labelled: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def imported(self) -> bool:
        """Whether another tool computes the rows, whether or not prereg starts that tool."""
        return self.task in ("import", "command")

    @property
    def fits_on_test_items(self) -> bool:
        """Whether a custom task has fit and test stages, and nothing splits their items."""
        roles = {stage.role for stage in self.stages if stage.over == ITEMS}
        is_split = self.fit_items is not None or self.cross_fitted
        return self.task_file is not None and roles >= {"fit", "test"} and not is_split

    @property
    def stored_files(self) -> list[StoredFile]:
        """Every file of the run that the record holds a copy of."""
        files = [
            *self.tables.values(),
            self.task_file,
            *(self.command.files if self.command else ()),
        ]
        return [file for file in files if file]

    @property
    def items(self) -> DataFile:
        return self.tables[ITEMS]

    @property
    def analysis_keys(self) -> dict[str, Any]:
        """The fields that affect the analysis but not the stored rows, by name."""
        return {"stacks": self.stacks, "ranges": self.ranges, "derived": self.derived}

    def sort_derived(self) -> list[str]:
        """Return the derived names, each after its input. Raise ValueError for a cycle."""
        return sort_topologically(
            {
                name: (derivation.measure,) if derivation.measure in self.derived else ()
                for name, derivation in self.derived.items()
            }
        )

    def list_inputs(self, name: str) -> list[str]:
        """Return the stored measures and attributes that the column `name` is computed from."""
        parts = [self.derived[name].measure] if name in self.derived else self.stacks.get(name, ())
        return [stored for part in parts for stored in self.list_inputs(part)] or [name]


@dataclass(frozen=True)
class RowSource:
    """The rows that `where` selects in these runs, and what is read from them."""

    runs: tuple[str, ...]
    where: Selection
    measure: str
    against: str | None = None


@dataclass(frozen=True)
class Term:
    """`over` is a ratio's denominator, or the other rows that a score is compared against."""

    weight: float
    source: RowSource
    over: RowSource | None = None


@dataclass(frozen=True)
class Reference:
    """The `measure` of `run` whose labels correct a judge."""

    run: str
    measure: str


@dataclass(frozen=True)
class Cell:
    """One estimate: the weighted sum of a statistic over terms. `missing` may be a fill value."""

    test: str
    at: dict[str, Level]
    statistic: str
    terms: Annotated[tuple[Term, ...], msgspec.Meta(min_length=1)]
    average_over: tuple[str, ...]
    statistic_per: dict[str, tuple[Level, ...]]
    cluster: tuple[str, ...]
    missing: Literal["error", "drop"] | float
    null_value: float
    alternative: Alternative
    interval: str
    method: str
    label: str | None = None
    predictors: tuple[str, ...] = ()
    baseline: tuple[str, ...] = ()
    folds_by: str | None = None
    fit_where: Selection | None = None
    fixed: tuple[str, ...] = ()
    parameters: dict[str, float | str] = field(default_factory=dict)
    equivalence_margin: Annotated[float, msgspec.Meta(gt=0)] | None = None
    reference: Reference | None = None

    @property
    def sources(self) -> list[RowSource]:
        return [source for term in self.terms for source in (term.source, term.over) if source]

    @property
    def runs(self) -> list[str]:
        runs = [run for source in self.sources for run in source.runs]
        return list(dict.fromkeys([*runs, self.reference.run] if self.reference else runs))

    def list_columns(self, source: RowSource) -> list[str]:
        """Return the measures and attributes of `source` that are read as numbers."""
        names = (source.measure, source.against, self.label, *self.predictors, *self.baseline)
        return list(dict.fromkeys(name for name in names if name))

    def list_row_values(self, source: RowSource) -> list[str]:
        """Return the columns of `source`, and any reference labels, which may be another run's."""
        columns = self.list_columns(source)
        return [*columns, self.reference.measure] if self.reference else columns

    def get_level(self, key: str) -> Level | None:
        """Return the cell's level of the factor or attribute `key`, or None if it has several."""
        source = self.terms[0].source
        fixed = {"test": self.test, "measure": source.measure, "against": source.against}
        fixed |= {"run": source.runs[0]} if len(source.runs) == 1 else {}
        level = (fixed | source.where | self.at).get(key)
        return None if isinstance(level, tuple | ValueFilter) else level


@dataclass(frozen=True)
class Family:
    """The cells whose p-values are corrected together."""

    alpha: Annotated[float, msgspec.Meta(gt=0, le=0.5)]
    correction: str
    correct_within: tuple[str, ...]
    resamples: Annotated[int, msgspec.Meta(ge=100, le=1_000_000)]
    cells: tuple[Cell, ...]

    @cached_property
    def runs(self) -> list[str]:
        return sorted({run for cell in self.cells for run in cell.runs})


@dataclass(frozen=True)
class Gate:
    """The conditions that the selected cells of `families` must meet."""

    families: tuple[str, ...]
    tests: tuple[str, ...] | None
    where: Selection
    for_each: tuple[str, ...]
    require: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    inconclusive_if: tuple[str, ...]
    needs: tuple[str, ...]
    either_direction: bool = False


@dataclass(frozen=True)
class Lock:
    """A compiled plan. `previous` is the digest of the lock that it amends."""

    format: int
    purpose: Literal["study", "pilot"]
    previous: str | None
    methods: dict[str, str]
    title: str
    description: str
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
    runs: dict[str, Run]
    families: dict[str, Family]
    gates: dict[str, Gate]
    seen_results: tuple[str, ...]
    package_version: str | None = None

    def get_run_digest(self, name: str) -> str:
        """Return the digest of the run `name`. Locks with equal digests share its rows."""
        if name not in self._run_digests:
            run = replace(self.runs[name], stacks={}, ranges={}, derived={})
            seeds = () if run.imported else (self.seed,)
            source_digests = [self.get_run_digest(other) for other in run.after]
            self._run_digests[name] = compute_digest(
                [name, self.purpose, run, seeds, source_digests]
            )
        return self._run_digests[name]

    def _get_analysis_key(self, name: str) -> list[object]:
        """Return the digest of the run `name`, and its keys that affect only the analysis."""
        return [self.get_run_digest(name), self.runs[name].analysis_keys]

    @cached_property
    def gate_digests(self) -> dict[str, str]:
        """The version of each gate: a digest of all that decides its verdict, except results."""
        families = {
            name: compute_digest([family, [self._get_analysis_key(run) for run in family.runs]])
            for name, family in self.families.items()
        }
        digests: dict[str, str] = {}
        for name in sort_topologically({name: gate.needs for name, gate in self.gates.items()}):
            gate = self.gates[name]
            parts = [*map(families.get, gate.families), *map(digests.get, gate.needs)]
            digests[name] = compute_digest([name, gate, parts, self.seed])
        return digests

    def list_required_gates(self, name: str) -> list[str]:
        """Return the gate `name` and its transitive prerequisites."""
        gates = [name]
        for gate in gates:
            gates += [
                prerequisite for prerequisite in self.gates[gate].needs if prerequisite not in gates
            ]
        return gates

    def list_required_runs(self, name: str) -> list[str]:
        """Return the runs that the gate `name` or one of its prerequisites reads."""
        return sorted(
            {run for gate in self.list_required_gates(name) for run in self.list_gate_runs(gate)}
        )

    def list_upstream_runs(self, names: Iterable[str]) -> list[str]:
        """Return the runs `names`, and every run that one of them builds on."""
        runs = list(names)
        for run in runs:
            runs += [other for other in self.runs[run].after if other not in runs]
        return runs

    def list_gate_runs(self, name: str) -> list[str]:
        """Return the runs that the families of the gate `name` read."""
        families = self.gates[name].families
        return sorted({run for family in families for run in self.families[family].runs})

    @cached_property
    def _run_digests(self) -> dict[str, str]:
        return {}


def sort_topologically(needs: dict[str, tuple[str, ...]]) -> list[str]:
    """Return the keys of `needs` in their order, but each after its dependencies.

    Raises:
        ValueError: if a dependency is cyclic or undefined.
    """
    ordered: dict[str, None] = {}
    while len(ordered) < len(needs):
        ready = (n for n in needs if n not in ordered and all(o in ordered for o in needs[n]))
        if (name := next(ready, None)) is None:
            unresolved = ", ".join(name for name in needs if name not in ordered)
            raise ValueError(f"these have cyclic or undefined dependencies: {unresolved}.")
        ordered[name] = None
    return list(ordered)


def diff_locks(old: Lock, new: Lock) -> list[str]:
    """Return one line for each key path at which the locks `old` and `new` differ."""
    # The release that wrote a lock is no part of its plan.
    unversioned = (
        replace(lock, previous=None, format=0, methods={}, package_version=None)
        for lock in (old, new)
    )
    old, new = unversioned
    if compute_digest(old) == compute_digest(new):
        return []
    before, after = map(msgspec.to_builtins, (old, new))
    return list(_iter_differences(before, after, ""))


def _iter_differences(old: Any, new: Any, path: str) -> Iterator[str]:
    sequences = isinstance(old, list | tuple) and isinstance(new, list | tuple)
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            inner = f"{path}.{key}".removeprefix(".")
            if key in old and key in new:
                yield from _iter_differences(old[key], new[key], inner)
            else:
                change = "removed" if key in old else "added"
                yield f"{inner}: {change} {_format_value(old.get(key, new.get(key)))}"
    elif sequences and len(old) == len(new) and old and isinstance(old[0], dict):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _iter_differences(*pair, f"{path}[{index}]")
    elif compute_digest(old) != compute_digest(new):
        yield f"{path}: {_format_value(old)} -> {_format_value(new)}"


def _format_value(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    if len(text) > 100 and isinstance(value, list | tuple):
        return f"({len(value):,} entries, {compute_digest(value)[:8]})"
    return text if len(text) <= 100 else text[:97] + "..."


def to_tuple(value: Any) -> tuple[Any, ...]:
    """Return `value`, a plan key that takes one value or a list, as a tuple."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)
