"""Render each command's result as lines of text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from prereg.reports.formatting import (
    describe_changed_gate,
    describe_methods,
    describe_shown_levels,
    describe_step,
    format_cell_note,
    format_figures,
    format_gate_reason,
    format_levels,
    format_number,
    format_remarks,
    format_standing,
    format_supplied_rows,
    list_step_details,
)
from prereg.reports.replay_text import GATE_COLUMNS, describe_replay, format_gate_replay
lazy from prereg.analysis.families import CellResult
lazy from prereg.analysis.status import Status
lazy from prereg.analysis.verdict import Verdict
lazy from prereg.api.attempts import AttemptSummary, RunResult
lazy from prereg.api.check import Check, RunSize
lazy from prereg.api.lock import LockResult
lazy from prereg.api.pilot import Pilot
lazy from prereg.api.power import Power
lazy from prereg.api.report import Report
lazy from prereg.audit.levels import Audit
lazy from prereg.audit.replayer import Replay
lazy from prereg.plan.costs import Cost

type Lines = Iterator[str]


def render_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Lines:
    """Yield `headers` and `rows` in aligned columns, omitting each column that is empty."""
    cells = [[" ".join(str(value).split()) for value in row] for row in rows]
    used = [index for index in range(len(headers)) if any(row[index] for row in cells)]
    widths = {index: max(len(row[index]) for row in (headers, *cells)) for index in used}
    for row in (headers, *cells) if cells else ():
        yield "  " + "  ".join(row[index].ljust(widths[index]) for index in used).rstrip()


def render_check(result: Check) -> Lines:
    """Yield the sizes, prompts and warnings in `result`."""
    counts = f"cells: {len(result.cells):,}; gates: {len(result.gates)}"
    yield f"The plan is valid. Rows to test, at most: {result.rows:,}; {counts}."
    yield from render_table(
        ("run", "task", "items", "clusters", "set aside", "fit only", "rough time", "disk", "rows"),
        (
            (
                r.name,
                r.task,
                r.items,
                r.clusters,
                r.set_aside or "",
                r.fit_items or "",
                _format_duration(r.cost),
                f"{r.cost.bytes / 1e6:,.1f} MB",
                ", ".join(f"{stage} {rows:,}" for stage, rows in r.rows.items()),
            )
            for r in result.runs
        ),
    )
    yield ""
    tests = [list(cells) for _, cells in groupby(result.cells, lambda c: (c.family, c.test))]
    yield from render_table(
        ("family", "test", "cells", "items", "clusters", "least adjusted p", "random factors"),
        (
            (
                cells[0].family,
                cells[0].test,
                len(cells),
                min(c.n or 0 for c in cells),
                min(c.clusters or 0 for c in cells),
                format_number(max(c.least_p_adjusted for c in cells)),
                ", ".join(dict.fromkeys(name for c in cells for name in c.random_factors)),
            )
            for cells in tests
        ),
    )
    for run in result.runs:
        yield from _render_prompt(run)
    if result.warnings:
        yield ""
        yield from result.warnings


def _render_prompt(run: RunSize) -> Lines:
    """Yield the prompt of `run` as string literals, so that white space is visible."""
    if prompt := run.prompt:
        yield ""
        yield f"Prompt of the run {run.name}, item {prompt.item!r} ({prompt.token_count:,} tokens):"
        yield from (f"  {line!r}" for line in prompt.text.splitlines(keepends=True))
        for tokens in prompt.answers:
            yield f"  answer tokens: {' '.join(map(repr, tokens))}"
    elif run.task not in ("import", "command"):
        yield ""
        yield f"The run {run.name} shows no prompt, because its tokenizer is not on this machine."


def render_lock(result: LockResult) -> Lines:
    """Yield the changes, the clusters to label and the digest in `result`."""
    yield from (f"  {change}" for change in result.changes)
    yield from _render_labelled(result)
    yield f"lock {result.lock}"


def _render_labelled(result: LockResult | Pilot) -> Lines:
    for run, measures in result.labelled.items():
        for measure, clusters in measures.items():
            yield f'Label "{measure}" of the run "{run}" in these clusters: {", ".join(clusters)}'


def render_run(result: RunResult) -> Lines:
    """Yield each attempt in `result`, and the record's digest."""
    yield from (
        map(_format_attempt, result.attempts) if result.attempts else ["No run is left to do."]
    )
    yield f"record {result.record}"


def render_pilot(result: Pilot) -> Lines:
    """Yield the attempts, set-aside items and cells in `result`."""
    yield from map(_format_attempt, result.attempts)
    for run, ids in result.items.items():
        listed = "." if result.cells else f": {', '.join(ids)}"
        yield f'The run "{run}" sets {len(ids):,} items aside{listed}'
    yield from _render_labelled(result)
    yield from render_cells(result.cells, "exploratory, on pilot items")


def render_verdict(result: Verdict) -> Lines:
    """Yield the cells, gates and digests in `result`."""
    yield from render_cells(result.cells)
    if result.gates:
        yield "\nGates"
        has_versions = bool(result.other_analyses) or any(
            g.lock != result.lock for g in result.gates
        )
        yield from render_table(
            ("gate", "at", "verdict", "standing", "lock", "because"),
            (
                (
                    g.name,
                    format_levels(g.at),
                    g.verdict,
                    format_standing(g),
                    g.lock[:8] if has_versions else "",
                    format_gate_reason(g),
                )
                for g in result.gates
            ),
        )
    yield from describe_methods(result)
    yield from map(describe_changed_gate, result.changed_gates)
    yield f"\nlock   {result.lock}\nrecord {result.record}"


def render_cells(cells: Sequence[CellResult], note: str | None = None) -> Lines:
    """Yield a table of `cells` for each family, with `note` in its heading."""
    for family, members in groupby(cells, lambda cell: cell.family):
        group = list(members)
        yield f"\nFamily {family}{format_remarks(group, note)}"
        names = list(dict.fromkeys(name for cell in group for name in cell.at))
        yield from render_table(
            (
                "test",
                *names,
                "n",
                "clusters",
                "estimate",
                "interval",
                "p",
                "adjusted p",
                "seeds",
                "",
            ),
            (
                (
                    c.test,
                    *(c.at.get(name, "") for name in names),
                    *format_figures(c),
                    f"{format_number(c.concordant_seeds, 'd')}/{c.seeds}"
                    if (c.seeds or 0) > 1
                    else "",
                    format_cell_note(c),
                )
                for c in group
            ),
        )


def render_status(result: Status) -> Lines:
    """Yield the history and the attempts in `result`."""
    for step in result.history:
        yield f"{step.time:%Y-%m-%d %H:%M:%S} UTC  {step.kind:6}  {describe_step(step)}"
        yield from (f"{'':35}{line}" for line in list_step_details(step))
    yield ""
    yield from render_table(
        ("run", "attempt", "state", "rows", "kind", "replaced by"),
        (
            (
                a.run,
                a.number_in_run,
                a.state,
                f"{a.rows:,}",
                ("pilot " if a.pilot else "") + ("imported" if a.imported else ""),
                result.attempts[a.replaced_by - 1].number_in_run if a.replaced_by else "",
            )
            for a in result.attempts
        ),
    )
    if result.not_started:
        yield f"Not started: {', '.join(result.not_started)}"
    yield (
        f"lock   {result.lock}\nrecord {result.record}" if result.lock else "There is no lock yet."
    )


def render_audit(result: Audit) -> Lines:
    """Yield the levels and replay findings in `result`."""
    notes = describe_shown_levels(result) | result.notes
    yield from render_table(
        ("level", "finding", ""),
        (
            (name, finding.replace("_", " "), notes.get(name, ""))
            for name, finding in result.levels.items()
        ),
    )
    yield from map(describe_changed_gate, result.changed_gates)
    if result.replay:
        yield from describe_replay(result.replay)
        yield from render_table(GATE_COLUMNS, map(format_gate_replay, result.replay.gates))
        yield from _render_signed_errors(result.replay)
    if result.record:
        yield f"record {result.record}"


def render_report(result: Report) -> Lines:
    """Yield the audit in `result`, and the page's path."""
    yield from render_audit(result.audit)
    yield f"Wrote {result.page}, with tables and the plan as prose beside it."


def _render_signed_errors(replay: Replay) -> Lines:
    by_size = sorted(replay.signed_errors, key=lambda error: abs(error.mean))
    largest = {(error.run, error.at): error for error in by_size}
    yield from render_table(
        ("run", "arm", "rows", "largest mean signed error"),
        (
            (e.run, e.at, e.rows, f"{e.mean:+.1e} in {e.measure}")
            for _, e in sorted(largest.items())[:24]
        ),
    )


def _format_duration(cost: Cost) -> str:
    if cost.seconds is None:
        return "run a pilot to see"
    unit, size = next(
        (u, s) for u, s in (("h", 3600), ("min", 60), ("s", 1)) if cost.seconds >= 2 * s or s == 1
    )
    basis = "as in the pilot" if cost.basis == "pilot" else "on this CPU"
    return f"{cost.seconds / size:,.0f} {unit} {basis}"


def _format_attempt(attempt: AttemptSummary) -> str:
    line = f'Attempt {attempt.number_in_run} of "{attempt.run}" is {attempt.state}'
    line += f", with {format_supplied_rows(attempt.rows, attempt.missing_rows)}"
    return f"{line}: {attempt.reason}." if attempt.reason else f"{line}."


def render_power(result: Power) -> Lines:
    """Yield each gate's power in `result`."""
    source = (
        f"drawn from {result.pilot_clusters} pilot clusters"
        if result.pilot_clusters
        else f"with spread {result.spread:g} and icc {result.icc:g}"
    )
    yield f"{result.simulations:,} simulated studies, {source}."
    yield from render_table(
        (
            *("gate", "at", "values", "effect", "power", "95% interval"),
            *("smallest effect at 80%", "clusters", "needed for 80%"),
        ),
        (
            (
                f"{gate.name} (descriptive)" if gate.descriptive else gate.name,
                format_levels(gate.at),
                gate.values,
                format_number(gate.effect),
                f"{gate.power:.0%} ± {gate.power_error:.0%}",
                "" if gate.power_low is None else f"{gate.power_low:.0%} to {gate.power_high:.0%}",
                format_number(gate.smallest_effect),
                gate.clusters,
                format_number(gate.clusters_needed, ",d"),
            )
            for gate in result.gates
        ),
    )
