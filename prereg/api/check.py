"""`check`: validate a plan and report its size."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from prereg.analysis.columns import Columns
from prereg.analysis.families import CellResult
from prereg.analysis.frames import Tabular
from prereg.plan.compiler import CompiledPlan, compile_plan
from prereg.plan.costs import Cost, estimate_cost
from prereg.plan.gate_checks import iter_gate_warnings
from prereg.plan.harness_checks import validate_new_runs
from prereg.plan.prompt_preview import PromptPreview, preview_prompt
from prereg.study.history import History, StrPath


@dataclass(frozen=True)
class RunSize:
    """A run's counts. `rows` is each stage's maximum, which an eligibility rule may reduce."""

    name: str
    task: str
    items: int
    clusters: int
    set_aside: int
    fit_items: int
    rows: dict[str, int]
    cost: Cost
    prompt: PromptPreview | None


@dataclass(frozen=True)
class Check(Tabular):
    """A valid plan's size, and `warnings` about what limits its gates.

    `rows` counts the rows that tests read, and `other_rows` those that screen items, fit, or set a
    baseline.
    """

    title: str
    rows: int
    other_rows: int
    runs: list[RunSize]
    cells: list[CellResult]
    gates: list[str]
    warnings: list[str]

    tables: ClassVar = {
        "cells": "family test n clusters least_p_adjusted",
        "runs": "name task items rows",
    }


def check(study: StrPath = ".") -> Check:
    """Validate the plan in `study`, and count its rows, cells and clusters.

    Raises:
        InputError: the plan is invalid, or a gate cannot pass or would pass in the wrong direction.
    """
    history = History.from_study(Path(study))
    plan = compile_plan(Path(study), history, hash_models=False)
    validate_new_runs(history, plan, with_models=False)
    runs = [_measure_run_size(history, plan, name) for name in plan.order.runs]
    counts = {(run.name, stage): rows for run in runs for stage, rows in run.rows.items()}
    rows = sum(counts[stage] for stage in set(_iter_tested_stages(plan)))
    cells = [plan.summaries[name][i] for name, order in plan.order.families for i in order]
    gates = list(plan.order.gates)
    warnings = [
        text for name in gates for text in iter_gate_warnings(name, plan.lock, plan.summaries)
    ]
    return Check(plan.lock.title, rows, sum(counts.values()) - rows, runs, cells, gates, warnings)


def _iter_tested_stages(plan: CompiledPlan) -> Iterator[tuple[str, str]]:
    runs = {name: Columns(run.run, run.design) for name, run in plan.runs.items()}
    # Levels do not change the stages that a test reads, so one cell stands for all of them.
    sources = {
        (name, cell.test, source.runs, source.measure, source.against): (cell, source)
        for name, family in plan.lock.families.items()
        for cell in family.cells
        for source in cell.sources
    }
    for cell, source in sources.values():
        for run in source.runs:
            yield run, runs[run].find_stages(runs[run].list_columns_read(cell, source))[0].name


def _measure_run_size(history: History, plan: CompiledPlan, name: str) -> RunSize:
    run, design = plan.runs[name].run, plan.runs[name].design
    item_indices = design.roles["all"]
    return RunSize(
        name=name,
        task=run.task,
        items=len(item_indices),
        clusters=len(design.tables["items"].clusters.take(item_indices).unique()),
        set_aside=len(run.set_aside),
        fit_items=len(run.fit_items or ()),
        rows={
            stage.name: len(design.get_candidate_items(stage)) * stage.grid.size
            for stage in run.stages
        },
        cost=estimate_cost(history, name, plan.runs[name]),
        prompt=preview_prompt(plan, name),
    )
