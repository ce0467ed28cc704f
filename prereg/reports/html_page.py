"""One HTML page that needs no other file, no script and no network."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from prereg.analysis.conditions import Condition, parse_conditions
from prereg.analysis.families import CellResult
from prereg.analysis.status import Status
from prereg.analysis.verdict import GateResult, Verdict, VerdictBuilder
from prereg.audit.gate_bounds import GateReplay
from prereg.audit.levels import Audit
from prereg.reports import formatting, replay_text
from prereg.reports.axes import Axis
from prereg.reports.charts import Charts
from prereg.reports.model_table import list_models
from prereg.reports.plan_text import Section
from prereg.reports.responses import sample_responses
from prereg.study.history import History
from prereg.study.locks import Family, Gate, Lock


@dataclass(frozen=True)
class Forest:
    """The forest plot of a family. Consecutive cells with one statistic share an axis."""

    family: str
    remarks: str
    methods: str
    alpha: float
    groups: list[tuple[Axis, list[CellResult]]]


@dataclass(frozen=True)
class GateRow:
    """A gate's `result`, its locked definition, and what replay showed about it."""

    result: GateResult
    gate: Gate
    replay: GateReplay | None

    @property
    def conditions(self) -> list[tuple[Condition, float | None, bool | None]]:
        """Each required condition, with the deciding cell's value and whether that satisfies it."""
        cell, conditions = self.result.cell, parse_conditions(self.gate.require)
        return [(c, c.get_value(cell), c.evaluate_cell(cell)) for c in conditions]


def render_page(
    builder: VerdictBuilder, verdict: Verdict, status: Status, audit: Audit, plan: list[Section]
) -> str:
    """Return the HTML of `verdict`, which `builder` computed, with the record's other results."""
    history, current = builder.history, builder.history.current
    runs = builder.get_finished_runs(current.lock, builder.select_counted_attempts(current.lock))
    charts = Charts(current, runs)
    # The token tables of a record that fails its audit may be unreadable.
    ledgers = (
        [] if audit.exit_status == 1 else [runs[n].results for n in current.order.runs if n in runs]
    )
    environment = Environment(
        loader=PackageLoader("prereg.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: (
            formatting.escape_control_characters(value) if type(value) is str else value
        ),
    )
    return environment.get_template("page.html.j2").render(
        title=plan[0].title,
        verdict=verdict,
        status=status,
        audit=audit,
        plan=plan,
        gates=_build_gate_rows(history, verdict, audit),
        forests=_build_forests(verdict.cells, current.lock),
        other_forests=[
            (other, _build_forests(other.cells, history.by_digest[other.lock].lock))
            for other in verdict.other_analyses
        ],
        charts=charts.group_by_heading(),
        heat_maps=charts.build_heat_maps(),
        models=list_models(history),
        responses=[
            r for results in ledgers if results for r in sample_responses(results, verdict.record)
        ],
        formatting=formatting,
        replay_text=replay_text,
    )


def _build_gate_rows(history: History, verdict: Verdict, audit: Audit) -> list[GateRow]:
    def get_key(gate: GateResult | GateReplay) -> tuple[object, ...]:
        return gate.lock, gate.name, *gate.at.items(), *gate.attempts.items()

    replays = {get_key(gate): gate for gate in (audit.replay.gates if audit.replay else ())}
    return [
        GateRow(
            gate, history.by_digest[gate.lock].lock.gates[gate.name], replays.get(get_key(gate))
        )
        for gate in verdict.gates
    ]


def _build_forests(cells: Sequence[CellResult], lock: Lock) -> list[Forest]:
    forests = []
    for name, group in groupby(cells, lambda cell: cell.family):
        members, family = list(group), lock.families[name]
        by_statistic = [list(run) for _, run in groupby(members, lambda cell: cell.statistic)]
        forests.append(
            Forest(
                family=name,
                remarks=formatting.format_remarks(members),
                methods=_describe_methods(family, members),
                alpha=family.alpha,
                groups=[(_build_axis(run), run) for run in by_statistic],
            )
        )
    return forests


def _describe_methods(family: Family, cells: Sequence[CellResult]) -> str:
    """Name the methods that `cells` used, which can differ from cell to cell."""
    intervals = ", ".join(dict.fromkeys(cell.interval for cell in cells))
    tests = ", ".join(dict.fromkeys(cell.method for cell in cells))
    return (
        f"{100 * (1 - family.alpha):g}% intervals: {intervals}. Tests: {tests}. "
        f"Correction: {family.correction}. Resamples: {family.resamples:,}."
    )


def _build_axis(cells: Sequence[CellResult]) -> Axis:
    return Axis.from_values(
        value
        for cell in cells
        for value in (cell.estimate, cell.ci_low, cell.ci_high, cell.null_value)
    )
