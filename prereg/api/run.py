"""`run`: execute each unfinished harness or command run, and seal its ledger."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.errors import InputError
from harness.models.pool import ModelPool
from harness.models.verbosity import silence_transformers
from harness.runner.pipeline import Runner
from harness.runner.process_group import ProcessGroup
from harness.runner.validation import validate_requests
from harness.spec.items import RunDesign
from harness.spec.models import MAIN
from harness.task_api.context import Context
from ledgers.attempts import Attempt
from ledgers.canonical_json import encode_canonical_json
from ledgers.errors import RecordError
from ledgers.journal import Cause, Event
from ledgers.paths import get_attempt_directory
from ledgers.writer import Writer, acquire_writer
from prereg.analysis.columns import Columns
from prereg.analysis.stopping import get_stop_reason
from prereg.api.attempts import (
    AttemptSummary,
    RunResult,
    require_reason,
    require_run,
    seal_attempt,
    stop_attempt,
    summarize_attempt,
)
from prereg.api.command_runs import CommandJob
from prereg.api.lock import add_lock, require_match
from prereg.api.progress import print_stderr, show_progress_bars
from prereg.plan.compiler import CompiledPlan, compile_plan
from prereg.plan.harness_checks import list_checkpoints
from prereg.plan.weights import require_harness
from prereg.study.history import History, StrPath
lazy from harness.engine import Engine
lazy from harness.models.loading import describe_environment, use_device
lazy from harness.runner.engine_build import describe_engine_build

type Progress = Callable[[str, int, int], None]


def run(study: StrPath = ".", *, run: str | None = None, replace: str | None = None) -> RunResult:
    """Start or resume every unfinished harness or command run.

    Args:
        study: The study directory.
        run: The only run to execute.
        replace: The reason for a new attempt at `run`. Its gates are exploratory.

    Raises:
        InputError: A model or program is unavailable, or a command fails.
        RecordError: There is no lock, or the plan, its files or its models differ from it.
    """
    history = History.from_study(Path(study))
    lock = history.current.lock
    require_reason(replace)
    if replace and not run:
        raise InputError("Name the run whose attempt is to be replaced, with --run.")
    plan = compile_plan(Path(study), history, hash_models=[run] if run else True)
    require_match(history, plan)
    if run:
        require_run(lock, run, imported=False)
    names = [run] if run else [name for name in plan.order.runs if lock.runs[name].task != "import"]
    return run_compiled_plan(history, plan, names, replace)


def run_compiled_plan(
    history: History, plan: CompiledPlan, names: Sequence[str], replace: str | None = None
) -> RunResult:
    """Execute the unfinished runs among `names` in order, as the only writer of the record."""
    summaries, group, record = [], ProcessGroup.from_environment(), history.record
    if group.size > 1 and (commands := [name for name in names if plan.lock.runs[name].command]):
        raise InputError(
            f'The run "{commands[0]}" starts a command, which torchrun would repeat in each '
            "process. Run it without torchrun, and name each harness run with --run."
        )
    group.wait_at_barrier()
    writer_lock = acquire_writer(record) if group.is_leader else nullcontext(Writer(record))
    with writer_lock as writer:
        for name in names:
            attempts = history.list_attempts(plan.lock, name)
            if replace and not attempts:
                raise InputError(f'The run "{name}" has no attempt to replace.')
            if attempts and attempts[-1].state != "open" and not replace:
                continue
            dependencies = plan.lock.runs[name].after
            unsealed = [r for r in dependencies if not history.find_sealed_attempt(plan.lock, r)]
            if unsealed and len(names) == 1:
                raise RecordError(f'The run "{name}" needs the run "{unsealed[0]}" sealed first.')
            if unsealed:
                print_stderr(f'Skipping the run "{name}": the run "{unsealed[0]}" is not sealed.')
                continue
            resumed = attempts[-1] if attempts and not replace else None
            if plan.lock.runs[name].command:
                summaries.append(CommandJob(history, plan, name, writer).execute(resumed, replace))
                continue
            require_harness()
            with (
                show_progress_bars(shown=group.is_leader) as progress,
                silence_transformers(),
                use_device(),
            ):
                job = _HarnessJob(history, plan, name, writer, group, progress)
                summaries.append(job.execute(resumed, replace))
    return RunResult(record.head or "", summaries)


@dataclass(frozen=True)
class _HarnessJob:
    """Starts or resumes an attempt at the harness run `name` of `plan`."""

    history: History
    plan: CompiledPlan
    name: str
    writer: Writer
    group: ProcessGroup
    progress: Progress

    def execute(self, resumed: Attempt | None, replace: str | None) -> AttemptSummary:
        task, design = self.plan.runs[self.name].task, self.plan.runs[self.name].design
        assert task is not None
        if resumed and self.history.get_results(resumed).design.is_legacy:
            # One attempt never mixes the prompts of two versions.
            design = design.to_legacy()
            task = type(task)(self.plan.lock.runs[self.name].settings, design.tables)
        models = self._create_model_pool(design.is_legacy)
        # Every check that needs no held-out row runs before the start is journalled.
        initial_context = self._create_context(self.name, None, models, design)
        validate_requests(task, initial_context, models, models.adapters)
        engines = {name: models.get_backend(name) for name in models.checkpoints}
        if (main := engines[MAIN]).path == "plain":
            print_stderr(f'The run "{self.name}" takes the plain batched path: {main.reason}')
        number = resumed.number if resumed else len(self.history.record.attempts) + 1
        self.group.wait_at_barrier()
        self._run_on_leader(partial(self._start, number, replace, main.path))
        attempt = self.history.record.attempts[number - 1]

        context = self._create_context(self.name, attempt, models, design)
        run, results = self.plan.lock.runs[self.name], context.results
        runner = Runner(
            task,
            context,
            models,
            self.writer,
            self.group,
            progress=lambda stage, done, total: self.progress(f"{self.name}: {stage}", done, total),
            halt=lambda: (
                get_stop_reason(Columns(run, results.design, results)) if run.stop_if else None
            ),
        )
        try:
            reason = runner.run()
        except BaseException as error:
            # Record only the error's type, since its message may hold a path. The disk may be full.
            with suppress(OSError):
                cause: Cause = "failed" if isinstance(error, Exception) else "interrupted"
                if self.group.is_leader:
                    stop_attempt(self.writer, attempt, cause, type(error).__name__)
            raise
        if reason:
            self._run_on_leader(partial(stop_attempt, self.writer, attempt, "rule", reason))
        else:
            self._run_on_leader(partial(seal_attempt, self.writer, attempt))
        return summarize_attempt(attempt, reason)

    def _run_on_leader(self, step: Callable[[], None]) -> None:
        if self.group.is_leader:
            step()
        self.group.wait_at_barrier()
        self.history.load_new_entries()
        self.group.wait_at_barrier()

    def _start(self, number: int, replace: str | None, path: str) -> None:
        history, record, pilot = (
            self.history,
            self.history.record,
            self.plan.lock.purpose == "pilot",
        )
        if pilot and self.plan.digest not in history.by_digest:
            add_lock(self.writer, history, self.plan, "pilot")
        lock = self.plan.digest if pilot else history.current.digest
        event = Event("start", lock=lock, attempt=number, run=self.name, reason=replace)
        file = f"{get_attempt_directory(number, self.name)}/start-{len(record.entries):06d}.json"
        environment = encode_canonical_json(
            describe_environment() | describe_engine_build() | {"engine": path}
        )
        self.writer.commit(event, [(file, environment)])

    def _create_model_pool(self, is_legacy: bool) -> ModelPool[Engine]:
        run, directories = self.plan.lock.runs[self.name], self.plan.runs[self.name].directories
        adapters = {name: directories["adapters", name] for name in run.adapters}
        return ModelPool(list_checkpoints(self.plan, self.name), adapters, Engine, is_legacy)

    def _create_context(
        self,
        name: str,
        attempt: Attempt | None,
        models: ModelPool[Engine] | None,
        design: RunDesign,
    ) -> Context:
        lock, history = self.plan.lock, self.history
        find_sealed = partial(history.find_sealed_attempt, lock)
        return Context(
            design,
            lock.seed,
            history.get_results(attempt) if attempt else None,
            models.prompter if models else None,
            {
                other: self._create_context(
                    other, find_sealed(other), None, self.plan.runs[other].design
                )
                for other in lock.runs[name].after
            },
        )
