"""The cells behind each entry of each gate, with the rows that replay can sample from them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from prereg.analysis.conditions import LOCATION_FIELDS, get_claimed_sign, parse_conditions
from prereg.analysis.families import CellResult
from prereg.analysis.gate_levels import Member, group_gate_cells
from prereg.analysis.verdict import GateResult, VerdictBuilder
from prereg.audit.contrasts import CellContrast, EditableResults
from prereg.study.history import History
from prereg.study.locks import Cell, Gate, Lock

_get_name = attrgetter("family", "test", "at")


@dataclass(frozen=True, eq=False)
class GatedCell:
    """One cell of a gate.

    member:    its family, and its index in that family
    direction: 1 if a higher estimate helps the gate to pass, and -1 if a lower one does
    """

    contrast: CellContrast
    member: Member
    result: CellResult
    alpha: float
    direction: int

    @property
    def units(self) -> Hashable:
        """A key that cells share if their errors have the same units and clustering."""
        cell = self.contrast.cell
        return cell.statistic, cell.terms[0].source.measure, cell.cluster


@dataclass(frozen=True, eq=False)
class GateEntry:
    """One entry of the verdict's gates. `deciding` is the one of its `cells` that decided it."""

    result: GateResult
    cells: list[GatedCell]
    deciding: GatedCell


@dataclass(frozen=True, eq=False)
class GateVersion:
    """The gate `name` under one `lock` and one choice of attempts, with an entry for each level.

    evaluated: the result of every cell of the lock, by family
    """

    lock: Lock
    name: str
    evaluated: Mapping[str, Sequence[CellResult]]
    entries: list[GateEntry]


def list_gate_versions(history: History) -> list[GateVersion]:
    """Return each version of a gate in `history`, with its entries that read harness rows."""
    builder, attempts = VerdictBuilder(history), history.record.attempts
    contrasts: dict[Hashable, CellContrast] = {}
    results = {a.number: EditableResults(history.get_results(a)) for a in attempts}
    versions = []
    for (digest, name, numbers), gate_results in groupby(
        builder.build_verdict().gates, lambda gate: (gate.lock, gate.name, gate.attempts)
    ):
        lock = history.by_digest[digest].lock
        gate, chosen = lock.gates[name], {run: attempts[n - 1] for run, n in numbers.items()}
        version = GateVersion(lock, name, builder.evaluate_cells(lock, chosen), [])
        groups = group_gate_cells(gate, lock)
        for result in (result for result in gate_results if result.verdict != "not_run"):
            cells = []
            for family, index in groups[tuple(result.at.values())]:
                cell, cell_result = (
                    lock.families[family].cells[index],
                    version.evaluated[family][index],
                )
                key = digest, family, index, *(numbers[run] for run in cell.runs)
                if key not in contrasts:
                    runs = {run: results[numbers[run]] for run in cell.runs}
                    contrasts[key] = CellContrast(lock, cell, runs)
                alpha, direction = (
                    lock.families[family].alpha,
                    _get_direction(gate, cell, cell_result),
                )
                cells.append(
                    GatedCell(contrasts[key], (family, index), cell_result, alpha, direction)
                )
            if any(cell.contrast.strata for cell in cells):
                deciding = next(c for c in cells if _get_name(c.result) == _get_name(result.cell))
                version.entries.append(GateEntry(result, cells, deciding))
        versions.append(version)
    return [version for version in versions if version.entries]


def _get_direction(gate: Gate, cell: Cell, result: CellResult) -> int:
    """Return the sign of a shift of `result` that helps `cell` to satisfy `gate`."""
    conditions = parse_conditions(gate.require)
    side = 1 if (result.estimate or 0) >= result.null_value else -1
    signs = {condition.sign for condition in conditions if condition.field in LOCATION_FIELDS}
    if cell.equivalence_margin or len(signs) > 1:
        return -side
    return side if gate.either_direction else get_claimed_sign(conditions, cell)
