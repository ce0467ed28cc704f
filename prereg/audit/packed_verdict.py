"""Compare the `verdict.json` of an archive with the verdict that its ledgers give.

A verdict of today's methods must match in every field but its messages. A verdict of earlier
methods must match in its estimates and counts, and its gates are listed where they now differ.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from harness.spec.layout import Level
from ledgers.canonical_json import decode_json
from ledgers.errors import RecordError
from ledgers.formats import is_supported_version
from ledgers.paths import VERDICT_FILE
from ledgers.storage import DirectoryStorage
from prereg.analysis.families import evaluate_samples
from prereg.analysis.samples import CellRows
from prereg.analysis.verdict import ChangedGate, Verdict, VerdictBuilder
from prereg.plan.document import PLAN
from prereg.study.history import History
from stats.sample import Options

MESSAGE_FIELDS = ("reason", "why")


@dataclass(frozen=True)
class _StableCell:
    """The fields of a cell that no correction of a method changes."""

    family: str
    test: str
    at: dict[str, Level]
    n: int | None
    clusters: int | None
    estimate: float | None


@dataclass(frozen=True)
class _StableVerdict:
    lock: str
    record: str
    cells: list[_StableCell]


@dataclass(frozen=True)
class _PackedGate:
    name: str
    at: dict[str, Level]
    lock: str
    attempts: dict[str, int]
    verdict: str
    standing: str


@dataclass(frozen=True)
class _PackedVerdict:
    gates: list[_PackedGate]
    methods: str = "1"  # Format 1 did not write this field.


def read_packed_verdict(history: History) -> bytes | None:
    """Return the verdict that was packed with the record of `history`, if there is one.

    An archive has no plan, so a `verdict.json` next to `prereg.yaml` is the user's own file.
    """
    storage = history.record.storage
    if isinstance(storage, DirectoryStorage) and (storage.root.parent / PLAN).is_file():
        return None
    return storage.read_sidecar(VERDICT_FILE)


def check_packed_verdict(content: bytes, verdict: Verdict, history: History) -> None:
    """Check `content`, the packed verdict, against `verdict`, which `history` gives today.

    Raises:
        RecordError: a field is missing or differs, or the methods cannot be those of the record.
    """
    methods = decode_json(content, _PackedVerdict, VERDICT_FILE).methods
    # A release cannot have packed a lock of later methods than its own.
    if not (
        is_supported_version(methods, verdict.methods)
        and is_supported_version(verdict.locked_methods, methods)
    ):
        raise RecordError(
            f"{VERDICT_FILE} names the methods version {methods!r}, expected "
            f"{verdict.locked_methods} to {verdict.methods}. If a later release packed it, "
            "install that release."
        )
    kind: Any = dict[str, Any] if methods == verdict.methods else _StableVerdict
    packed, recomputed = (
        msgspec.to_builtins(decode_json(document, kind, VERDICT_FILE))
        for document in (content, msgspec.json.encode(verdict))
    )
    if methods == "1" and any(_iter_differences(packed, recomputed, "")):
        estimates = _iter_exact_tie_estimates(history, verdict)
        for cell, estimate in zip(recomputed["cells"], estimates, strict=True):
            cell["estimate"] = estimate
    if location := next(_iter_differences(packed, recomputed, ""), None):
        raise RecordError(f"{VERDICT_FILE} does not follow from the ledgers, at {location}.")


def list_changed_gates(history: History, verdict: Verdict) -> list[ChangedGate]:
    """Return the gates that a packed verdict of earlier methods decided unlike `verdict`."""
    content = read_packed_verdict(history)
    if content is None or verdict.locked_methods == verdict.methods:
        return []
    outcomes = {_get_gate_key(gate): (gate.verdict, gate.standing) for gate in verdict.gates}
    changed = []
    for gate in decode_json(content, _PackedVerdict, VERDICT_FILE).gates:
        current = outcomes.get(_get_gate_key(gate), (None, None))
        if current != (gate.verdict, gate.standing):
            changed.append(ChangedGate(gate.name, gate.at, gate.verdict, gate.standing, *current))
    return changed


def _iter_exact_tie_estimates(history: History, verdict: Verdict) -> Iterator[float | None]:
    """Yield the estimates of `verdict` as methods version 1 had them: only equal floats tied."""
    builder, current = VerdictBuilder(history), history.current
    runs = builder.get_finished_runs(current.lock, builder.select_counted_attempts(current.lock))
    cells = (
        current.lock.families[f].cells[i] for f, order in current.order.families for i in order
    )
    for cell, result in zip(cells, verdict.cells, strict=True):
        if result.estimate is None:
            yield None
            continue
        data = CellRows(cell, runs).build_sample(exact_ties=True)
        options = Options(interval="none", test="none")
        yield evaluate_samples(data.statistic, [data.sample], options)[0].estimate


def _get_gate_key(gate: Any) -> tuple[object, ...]:
    return gate.name, gate.lock, frozenset(gate.at.items()), frozenset(gate.attempts.items())


def _iter_differences(packed: Any, recomputed: Any, location: str) -> Iterator[str]:
    """Yield the location of each difference. Another machine may round a last digit."""
    if isinstance(packed, dict) and isinstance(recomputed, dict):
        yield from (f"{location}.{key}" for key in sorted(packed.keys() ^ recomputed.keys()))
        for key, value in recomputed.items():
            if key in packed and key not in MESSAGE_FIELDS:
                yield from _iter_differences(packed[key], value, f"{location}.{key}")
    elif isinstance(packed, list) and isinstance(recomputed, list):
        if len(packed) != len(recomputed):
            yield location
        for index, pair in enumerate(zip(packed, recomputed, strict=False)):
            yield from _iter_differences(*pair, f"{location}[{index}]")
    elif isinstance(packed, float) and isinstance(recomputed, float):
        if not math.isclose(packed, recomputed, rel_tol=1e-6, abs_tol=1e-12):
            yield location
    elif packed != recomputed:
        yield location
