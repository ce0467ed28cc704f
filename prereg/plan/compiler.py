"""Compile a study's plan to a lock. Nothing is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness import tasks
from harness.errors import InputError, suggest_name
from ledgers.canonical_json import decode_json, encode_canonical_json, hash_bytes
from ledgers.formats import LOCK_DECODERS, get_current_format
from ledgers.journal import PlanOrder
from prereg.analysis.columns import Columns
from prereg.analysis.conditions import parse_conditions
from prereg.analysis.families import CellResult
from prereg.analysis.gate_levels import group_gate_cells
from prereg.plan.cells import parse_selection
from prereg.plan.document import Document, read_document
from prereg.plan.families import compile_families
from prereg.plan.gate_checks import check_gate
from prereg.plan.independence import check_independence
from prereg.plan.item_checks import check_new_items
from prereg.plan.run_dependencies import resolve_dependencies
from prereg.plan.runs import CompiledRun, RunCompiler
from prereg.plan.schema import load_base_schema, validate_values
from prereg.study.history import History
from prereg.study.locks import Gate, Lock, sort_topologically, to_tuple
from prereg.version import __version__
from stats import catalog


@dataclass(frozen=True)
class CompiledPlan:
    """A `lock`, the files (`copies`) that the record must hold, and each cell's counts."""

    lock: Lock
    order: PlanOrder
    runs: Mapping[str, CompiledRun]
    copies: Mapping[str, bytes]
    summaries: Mapping[str, Sequence[CellResult]]

    @cached_property
    def digest(self) -> str:
        """Return the SHA-256 that identifies the lock."""
        return hash_bytes(encode_canonical_json(self.lock))


def compile_plan(
    study: Path, history: History, *, hash_models: bool | Sequence[str], pilot: bool = False
) -> CompiledPlan:
    """Compile the plan in `study`, whose record is `history`.

    Args:
        study: the directory of the plan.
        history: the study's record.
        hash_models: whether to find and hash the models, or the runs for which to do so.
        pilot: whether to compile for the pilot items.

    Raises:
        InputError: the plan or its data is invalid.
    """
    document = read_document(study)
    plan = validate_values(document, (), document.values, load_base_schema())
    earlier = history.locks[-1] if history.locks else None
    copies: dict[str, bytes] = {}
    compiled_runs = {
        name: RunCompiler(
            document,
            name,
            earlier.lock.runs.get(name) if earlier else None,
            hash_models if isinstance(hash_models, bool) else name in hash_models,
            copies,
            history=history,
        ).compile(plan["seed"], pilot, [] if pilot else history.list_piloted_items())
        for name in plan["runs"]
    }
    runs = resolve_dependencies(document, compiled_runs, pilot, earlier.lock if earlier else None)
    columns = {name: Columns(compiled.run, compiled.design) for name, compiled in runs.items()}
    if pilot:
        columns = _build_study_columns(document, plan["seed"], runs)
    families = compile_families(document, plan["families"], columns)

    lock = Lock(
        format=get_current_format(LOCK_DECODERS),
        package_version=__version__,
        purpose="pilot" if pilot else "study",
        previous=earlier.digest if earlier and not pilot else None,
        methods={"statistics": catalog.VERSION, "tasks": tasks.VERSION},
        title=plan["title"],
        description=plan["description"],
        seed=int(plan["seed"]),
        runs={name: compiled.run for name, compiled in runs.items()},
        families={name: compiled.family for name, compiled in families.items()},
        gates={name: _compile_gate(document, name, spec) for name, spec in plan["gates"].items()},
        seen_results=tuple(sorted(plan["seen_results"])),
    )
    summaries = {name: compiled.summaries for name, compiled in families.items()}
    _check_gates(document, lock, summaries, earlier.lock if earlier else None)
    check_independence(document, lock, runs, earlier.lock if earlier else None)
    orders = [(name, compiled.order) for name, compiled in families.items()]
    # The round trip makes the lock equal to the one that is read back from the record.
    stored = decode_json(encode_canonical_json(lock), Lock, "The lock")
    check_new_items(document, stored, earlier.lock if earlier else None, columns, copies)
    plan_order = PlanOrder(tuple(runs), tuple(orders), tuple(plan["gates"]))
    return CompiledPlan(stored, plan_order, runs, copies, summaries)


def _build_study_columns(
    document: Document, seed: int, runs: Mapping[str, CompiledRun]
) -> dict[str, Columns]:
    """Return the full study's columns. A pilot has its cells, though some may be empty."""
    study_runs = {
        name: RunCompiler(document, name, None, False, {}).compile(seed, False, []) for name in runs
    }
    return {
        name: Columns(compiled.run, compiled.design)
        for name, compiled in resolve_dependencies(document, study_runs, False).items()
    }


def _compile_gate(document: Document, name: str, spec: Any) -> Gate:
    conditions = {}
    for key in ("require", "inconclusive_if"):
        with document.locate_errors("gates", name, key):
            conditions[key] = tuple(map(str, parse_conditions(tuple(spec[key]))))
    return Gate(
        families=to_tuple(spec["families"]),
        tests=to_tuple(spec["tests"]) if "tests" in spec else None,
        where=parse_selection(spec["where"]),
        for_each=to_tuple(spec["for_each"]),
        needs=to_tuple(spec["needs"]),
        either_direction=spec["either_direction"],
        **conditions,
    )


def _check_gates(
    document: Document, lock: Lock, summaries: Mapping[str, list[CellResult]], earlier: Lock | None
) -> None:
    for name, gate in lock.gates.items():
        with document.locate_errors("gates", name):
            _check_names("family", gate.families, list(lock.families))
            _check_names("gate", gate.needs, list(lock.gates))
            tests = [cell.test for family in gate.families for cell in summaries[family]]
            _check_names("test", gate.tests or (), list(dict.fromkeys(tests)))
            group_gate_cells(gate, lock)
        # A gate that is already locked stays runnable, even if today's rules would refuse it.
        if not (earlier and _is_gate_unchanged(name, earlier, lock)):
            with document.locate_errors("gates", name, "require"):
                check_gate(gate, lock, summaries)
    try:
        sort_topologically({name: gate.needs for name, gate in lock.gates.items()})
    except ValueError as error:
        raise document.create_error(("gates",), str(error)) from None


def _is_gate_unchanged(name: str, earlier: Lock, lock: Lock) -> bool:
    gate = lock.gates[name]
    return (
        earlier.gates.get(name) == gate
        and all(earlier.families.get(family) == lock.families[family] for family in gate.families)
        and all(
            run in earlier.runs and earlier.runs[run].items == lock.runs[run].items
            for run in lock.list_gate_runs(name)
        )
    )


def _check_names(kind: str, names: Sequence[str], choices: Sequence[str]) -> None:
    for name in names:
        if name not in choices:
            raise InputError(f'there is no {kind} "{name}". {suggest_name(name, choices)}')
