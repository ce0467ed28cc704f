"""Results as text, for both the terminal and the report."""

import re
from collections.abc import Iterator, Mapping, Sequence

lazy from prereg.analysis.families import CellResult
lazy from prereg.analysis.status import Step
lazy from prereg.analysis.verdict import ChangedGate, GateResult, Verdict
lazy from prereg.audit.levels import Audit

PROVENANCE_LABELS = {"command": "from a command", "log": "imported logs", "table": "imported"}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Return `text` with control and bidirectional-override characters as escape sequences."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def format_levels(at: Mapping[str, object]) -> str:
    return " ".join(f"{name}={level}" for name, level in at.items())


def format_number(value: float | None, number_format: str = ".3g") -> str:
    return "-" if value is None else format(value, number_format)


def format_figures(cell: CellResult) -> tuple[str, ...]:
    """Return the items, clusters, estimate, interval, p and adjusted p of `cell`."""
    counts = (format_number(count, "d") for count in (cell.n, cell.clusters))
    p_values = (format_number(p, ".2g") for p in (cell.p, cell.p_adjusted))
    return *counts, format_number(cell.estimate), format_interval(cell), *p_values


def format_interval(cell: CellResult) -> str:
    return (
        "-"
        if cell.ci_low is None
        else f"[{format_number(cell.ci_low)}, {format_number(cell.ci_high)}]"
    )


def format_remarks(cells: Sequence[CellResult], note: str | None = None) -> str:
    notes = [note, any(c.imported for c in cells) and "imported"]
    return "".join(f" ({note})" for note in notes if note)


def format_standing(gate: GateResult) -> str:
    """Return the standing of `gate`, whether it is descriptive, and the provenance of its rows."""
    labels = ("descriptive" if gate.descriptive else None, PROVENANCE_LABELS.get(gate.provenance))
    return ", ".join(filter(None, (gate.standing, *labels)))


def format_row_counts(cell: CellResult) -> str:
    """Return the numbers of missing and filtered rows in `cell`, or "" if there are none."""
    counts = {"missing": cell.missing_rows, "removed by an outcome filter": cell.filtered_rows}
    return "; ".join(
        f"{count:,} {'row' if count == 1 else 'rows'} {label}"
        for label, count in counts.items()
        if count
    )


def format_cell_note(cell: CellResult) -> str:
    """Return why a figure of `cell` is undefined, its row counts, and any widening."""
    widening = f"widened {cell.inflation:.2g}x for cross-fitting" if cell.inflation > 1 else None
    return "; ".join(filter(None, (cell.reason, format_row_counts(cell), widening)))


def format_gate_reason(gate: GateResult) -> str:
    """Return the reasons for the verdict and the standing of `gate`, and its caveats."""
    notes = [gate.reason, format_row_counts(gate.cell), gate.why]
    if gate.borderline:
        notes.append("within Monte Carlo error of a threshold")
    if runs := ", ".join(gate.runs_without_text):
        notes.append(f"the locked items of {runs} have no text, so only ids bind the results")
    return "; ".join(filter(None, notes))


def describe_methods(verdict: Verdict) -> Iterator[str]:
    """Yield a note if `verdict` was computed with later methods than its lock names."""
    if verdict.locked_methods != verdict.methods:
        yield (
            f"This plan was locked with version {verdict.locked_methods} of the statistical "
            "methods. Its intervals, p-values, verdicts and standing are recomputed with version "
            f"{verdict.methods}."
        )


def describe_changed_gate(gate: ChangedGate) -> str:
    """Return the packed verdict of `gate` beside the one that today's methods give."""
    name = f"{gate.name} {format_levels(gate.at)}".strip()
    current = f"{gate.verdict} ({gate.standing})" if gate.verdict else "not listed"
    return (
        f"The gate {name} was packed as {gate.packed_verdict} ({gate.packed_standing}), "
        f"and is now {current}."
    )


def describe_step(step: Step) -> str:
    """Return one line on the lock or attempt that `step` concerns, and on its reason."""
    subject = (step.lock or "")[:16]  # As many digits as --expect requires.
    if step.attempt:
        subject = f"attempt {step.number_in_run} of {step.run}"
    pilot = "pilot" if step.pilot and step.attempt else None
    exit_status = f"exit status {step.exit_status}" if step.exit_status else None
    details = (pilot, format_levels(step.levels), step.cause, exit_status, step.reason)
    return " ".join("; ".join(filter(None, (subject, *details))).split())


def list_step_details(step: Step) -> list[str]:
    """Return a line for each change of an amendment, and for each file of an import."""
    lines = list(step.changes)
    for file in step.files:
        settings = ", ".join(f"{key} {value}" for key, value in sorted(file.metadata.items()))
        rows = None if file.row_count is None else f"{file.row_count:,} rows"
        label = " as ".join(filter(None, (file.name, format_levels(file.levels))))
        details = "; ".join(filter(None, (settings, rows)))
        lines.append(" ".join(": ".join(filter(None, (label, details))).split()))
    return lines


def format_supplied_rows(row_count: int, missing_count: int) -> str:
    """Return `row_count`, and `missing_count` unless it is 0."""
    missing = f" supplied and {missing_count:,} missing" if missing_count else ""
    return f"{row_count:,} rows{missing}"


def describe_shown_levels(result: Audit) -> dict[str, str]:
    """Return a note for each level that `result` shows, by level."""
    notes = {"complete": format_supplied_rows(result.rows, result.missing_rows)}
    if result.unfinished:
        notes["complete"] += f"; not sealed: {', '.join(result.unfinished_names)}"
    if expect := result.expect:
        ancestor = f"an ancestor ({expect.kind}), and {expect.later_entries} entries follow it"
        notes["intact"] = f"the digest is {'the head' if expect.relation == 'head' else ancestor}"
    unchecked = {
        "left to replay": result.left_to_replay,
        "imported, so taken as given": result.imported,
    }
    notes["consistent"] = "; ".join(
        f"{reason}: {', '.join(names)}" for reason, names in unchecked.items() if names
    )
    if result.has_packed_verdict:
        notes["consistent"] = f"with its packed verdict; {notes['consistent']}".removesuffix("; ")
    if anchors := result.anchors:
        times = {f"lock {lock[:8]}": time for lock, time in anchors.locks.items()}
        notes["anchored"] = "; ".join(
            f"{subject} at {time:%Y-%m-%d %H:%M:%S} UTC"
            for subject, time in (times | {"head": anchors.head}).items()
            if time
        )
    if signers := result.signers:
        names = {f"lock {lock[:8]}": name for lock, name in signers.locks.items()}
        notes["signed"] = "; ".join(
            f"{subject} by {name}" if name else f"{subject} unsigned"
            for subject, name in (names | {"head": signers.head}).items()
        )
    return {level: note for level, note in notes.items() if result.levels[level] == "shown"}
