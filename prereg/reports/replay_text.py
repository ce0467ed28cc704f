"""The result of replay as text, for the terminal and the page."""

from collections.abc import Iterator

from prereg.reports.formatting import format_levels, format_number
lazy from prereg.audit.gate_bounds import GateReplay
lazy from prereg.audit.replayer import Replay

GATE_COLUMNS = ("gate", "at", "verdict", "discrepancy", "bound", "robust", "for a tighter bound")


def describe_replay(replay: Replay) -> Iterator[str]:
    """Yield sentences on what `replay` sampled and how well it agreed."""
    yield (
        f"Replayed {replay.sampled:,} of {replay.population:,} rows in float32, in "
        f"{replay.cells_sampled} of {replay.cells} gated cells. With the rows that they read, the "
        f"model ran {replay.instances:,} rows and {replay.token_evaluations:,} tokens."
    )
    if replay.detectable_share:
        yield (
            f"If {replay.detectable_share:.1%} of the rows were altered, the sample would contain "
            f"one of them with a probability of {replay.confidence:.0%}."
        )
    environment = "" if replay.same_environment else " The record is from another environment."
    yield (
        f"Top tokens agree in {format_number(replay.top_token_agreement, '.1%')} "
        f"({replay.near_ties} near ties). The largest relative logit error is "
        f"{replay.max_relative_logit_error:.2g}, and its cap is "
        f"{max(replay.tolerances.values()):g}.{environment}"
    )
    if replay.exact_batches:
        yield f"Batches that the engine reproduced bit for bit: {replay.exact_batches:,}."
    else:
        yield "No batch was compared bit for bit, which needs the record's hardware and software."
    if replay.refits:
        yield (
            f"Fits recomputed: {replay.refits}. They read {replay.fit_rows:,} stored rows, "
            f"of which {replay.fit_rows_replayed:,} were replayed."
        )
    if adapters := replay.adapters_taken_as_given:
        yield f"Training was not repeated: {len(adapters)} adapters were taken as given."
    if replay.gates:
        yield (
            f"Each gate's stored effect is within its bound of what the model gives, with "
            f"{replay.confidence:.0%} confidence, if the true values lie within the range of the "
            "stored ones. A robust verdict survives a shift of that size."
        )


def format_gate_replay(gate: GateReplay) -> tuple[str, ...]:
    """Return the values of GATE_COLUMNS for `gate`."""
    robust = "yes" if gate.robust else "no"
    if not gate.robust and gate.cells_sampled < gate.cells:
        robust += f" ({gate.cells_sampled} of {gate.cells} cells sampled)"
    if gate.items_sampled and gate.discrepancy_bound is None:
        robust += " (fitted on 16-bit rows)"
    advice = f"--replay {gate.next_sample}" if gate.next_sample else ""
    if gate.next_bound is not None:
        advice += f" gives about {gate.next_bound:.1g}"
    return (
        gate.name,
        format_levels(gate.at),
        gate.verdict,
        format_number(gate.discrepancy, "+.2g"),
        format_number(gate.discrepancy_bound, ".2g"),
        robust,
        advice,
    )


def describe_gate_bound(gate: GateReplay) -> str:
    """Return one sentence on how far the stored effect of `gate` can be from the model's."""
    if not gate.items_sampled:
        return "Replay sampled no item of this cell."
    if gate.discrepancy_bound is None:
        return "Replay gives no bound, because this cell's values come from a fit of 16-bit rows."
    outcome = "survives" if gate.robust else "is not shown to survive"
    return (
        f"Replay: within {gate.discrepancy_bound:.2g} of what the model gives, and the verdict "
        f"{outcome} that."
    )
