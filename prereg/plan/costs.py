"""Estimate a run's duration and disk usage without loading a model."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
from safetensors import SafetensorError, safe_open

from harness.spec.layout import ITEMS
from harness.spec.models import MAIN
from prereg.plan.runs import CompiledRun
from prereg.study.history import History

# As docs/performance.md measures them.
OPERATIONS_PER_CORE = 6e10
SECONDS_TO_LOAD = 8
IMPORTED_ROWS_PER_SECOND = 1e6

BYTES_PER_MEASURE, BYTES_PER_TOKEN, CHARACTERS_PER_TOKEN, TEMPLATE_TOKENS = 6, 20, 4, 20
_SIZE_IN_NAME = re.compile(r"(\d+(?:\.\d+)?)([mb])\b", re.IGNORECASE)


@dataclass(frozen=True)
class Cost:
    """`seconds` is None where the model's size is unknown."""

    seconds: float | None
    bytes: int
    basis: Literal["pilot", "CPU"]


def estimate_cost(history: History, name: str, compiled: CompiledRun) -> Cost:
    """Estimate the cost of the run `name`, from a comparable pilot in `history` if there is one."""
    return _estimate_from_pilot(history, name, compiled) or _estimate_from_design(compiled)


def _estimate_from_pilot(history: History, name: str, compiled: CompiledRun) -> Cost | None:
    """Scale the cost of a pilot with the same grid and model by the ratio of item counts."""
    for attempt in reversed(history.record.attempts):
        run = history.get_run(attempt)
        models = [{k: m.weights.name for k, m in r.models.items()} for r in (run, compiled.run)]
        is_comparable = (attempt.run, run.stages, models[0]) == (
            name,
            compiled.run.stages,
            models[1],
        )
        if (
            is_comparable
            and history.is_pilot(attempt)
            and attempt.state == "sealed"
            and compiled.task
        ):
            entries = [e for e in history.record.entries if e.event.attempt == attempt.number]
            start_entries = [entry for entry in entries if entry.event.kind == "start"]
            scale, sizes = (
                len(compiled.design.roles["all"]) / len(run.set_aside),
                history.record.storage.list_sizes(),
            )
            if len(start_entries) == 1:
                seconds = (entries[-1].time - start_entries[0].time).total_seconds()
                return Cost(
                    scale * seconds,
                    round(scale * sum(map(sizes.__getitem__, attempt.files))),
                    "pilot",
                )
    return None


def _estimate_from_design(compiled: CompiledRun) -> Cost:
    design = compiled.design
    rows = {
        name: len(design.get_candidate_items(s)) * s.grid.size for name, s in design.stages.items()
    }
    size = sum(
        rows[name] * len(s.measures) * BYTES_PER_MEASURE for name, s in design.stages.items()
    )
    if compiled.run.command:
        return Cost(None, size, "CPU")
    if compiled.task is None:
        return Cost(1 + sum(rows.values()) / IMPORTED_ROWS_PER_SECOND, size, "CPU")
    parameters = _count_parameters(
        compiled.run.models[MAIN].weights.name, compiled.directories.get(("models", MAIN))
    )
    prompt, tokens = TEMPLATE_TOKENS + _measure_longest_field(compiled) / CHARACTERS_PER_TOKEN, 0.0
    for stage in (stage for stage in compiled.task.stages() if stage.reads_a_model):
        prompts, extra_tokens = stage.work
        tokens += rows[stage.name] * (prompts * prompt + extra_tokens)
        # Layers x width is typically 1.5 times the square root of the parameter count.
        states = 4 * 1.5 * math.sqrt(parameters or 0) * prompts if stage.keep else 0
        size += round(rows[stage.name] * ((2 + extra_tokens) * BYTES_PER_TOKEN + states))
    rate = OPERATIONS_PER_CORE * (os.cpu_count() or 1)
    return Cost(parameters and SECONDS_TO_LOAD + 2 * parameters * tokens / rate, size, "CPU")


def _measure_longest_field(compiled: CompiledRun) -> float:
    columns = compiled.design.tables[ITEMS].columns
    texts = (columns[name] for name in compiled.run.fields.values())
    means = (pc.mean(pc.binary_length(t)).as_py() for t in texts if pa.types.is_string(t.type))
    return float(max(filter(None, means), default=0))


def _count_parameters(name: str, directory: Path | None) -> float | None:
    """Count the weights in `directory`, or else parse a `name` such as Qwen2.5-7B."""
    count = 0
    for path in directory.glob("*.safetensors") if directory else ():
        try:
            with safe_open(path, "numpy") as file:
                count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
        except SafetensorError:
            return None
    if not count and (match := _SIZE_IN_NAME.search(name)):
        return float(match[1]) * (1e9 if match[2].lower() == "b" else 1e6)
    return count or None
