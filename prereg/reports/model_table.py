"""The real model behind each run and each level of a locked plan."""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.spec.models import MAIN
from ledgers.canonical_json import compute_digest
from ledgers.journal import ImportSource
from prereg.reports.formatting import format_levels
from prereg.study.history import History
from prereg.study.locks import Run, Weights


@dataclass(frozen=True)
class ModelUse:
    """A model that `run` reads. `role` is the level or the task's name for it."""

    run: str
    role: str
    name: str
    details: str


def list_models(history: History) -> list[ModelUse]:
    """Return the models of each run in the current lock of `history`, in the plan's order."""
    lock = history.current.lock
    uses: list[ModelUse] = []
    for name in history.current.order.runs:
        uses += _iter_run_models(name, lock.runs[name])
        for attempt in history.list_attempts(lock, name):
            uses += (_describe_log(name, log) for log in attempt.sources if "model" in log.metadata)
    return list(dict.fromkeys(uses))


def _describe_log(run: str, log: ImportSource) -> ModelUse:
    revision = f"revision {log.metadata['revision']}, " if "revision" in log.metadata else ""
    details = f"{revision}as stated by the imported log"
    return ModelUse(run, format_levels(log.levels), str(log.metadata["model"]), details)


def _iter_run_models(name: str, run: Run) -> Iterator[ModelUse]:
    systems = run.settings.get("compare") if run.task == "benchmark" else None
    roles = {f"model={level}": system for level, system in (systems or {}).items()}
    for role, system in (roles or {key: {"model": key} for key in run.models}).items():
        if (model := run.models.get(system.get("model", MAIN))) is None:
            continue
        details = [model.dtype, _identify_weights(model.weights)]
        if adapter := run.adapters.get(system.get("adapter", "")):
            details.append(f"with the adapter {adapter.name} ({_identify_weights(adapter)})")
        if prompt := system.get("system"):
            details.append(f"system prompt: {prompt}")
        yield ModelUse(name, role, model.weights.name, ", ".join(details))


def _identify_weights(weights: Weights) -> str:
    if weights.commit:
        return f"commit {weights.commit[:12]}"
    return f"local files {compute_digest(weights.files)[:12]}"
