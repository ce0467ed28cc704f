"""The level `replayed`: sample rows, replay them in float32, and test the differences."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
lazy from transformers import PreTrainedModel

from harness import tasks
from harness.errors import InputError
from harness.spec.requests import Decode
from ledgers.attempts import Attempt
from ledgers.canonical_json import compute_digest
from ledgers.errors import RecordError
from prereg.audit.bias_families import BiasFamilies, SignedError, get_coarsest_dtype
from prereg.audit.contrasts import CellContrast, Discrepancy, StageReplay
from prereg.audit.environment import has_float32_residual, is_same_environment
from prereg.audit.exact_batches import check_exact_batches
from prereg.audit.gate_bounds import GateReplay, bound_gates
from prereg.audit.gated_cells import list_gate_versions
from prereg.audit.model_files import ModelFinder
from prereg.audit.task_loader import NotCheckedError, load_attempt_task
from prereg.study.history import History
from replay.attempt import AttemptReplay, Backends, OtherPromptsError
from replay.comparison import SAME_ENVIRONMENT_CAP, TOLERANCE_CAPS, ReplayComparison
from replay.sampling import CONFIDENCE, ReplaySample, RowKey, Stratum, draw_sample
lazy from replay.reference import ReferenceBackend

# How many rows are read together, which bounds the memory of their readings.
CHUNK_ROWS = 256

type Progress = Callable[[str, int, int], None]
type RowsByStage = Mapping[tuple[int, str], set[int]]


@dataclass(frozen=True)
class Replay:
    """The result of replay. docs/reviewing.md defines each field."""

    sampled: int
    population: int
    detectable_share: float
    confidence: float
    cells: int
    cells_sampled: int
    instances: int
    token_evaluations: int
    top_token_agreement: float | None
    near_ties: int
    max_relative_logit_error: float
    max_relative_array_error: float
    refits: int
    fit_rows: int
    fit_rows_replayed: int
    tolerances: dict[str, float]
    same_environment: bool
    exact_batches: int
    gates: list[GateReplay]
    signed_errors: list[SignedError]
    adapters_taken_as_given: list[str]


def replay_record(
    history: History,
    count: int | None,
    finder: ModelFinder,
    tolerance: float | None,
    trust_task_code: bool,
    progress: Progress,
) -> Replay:
    """Replay `count` rows of `history`, or all of them if it is None.

    Raises:
        RecordError: if the record is not what its models return.
        NotCheckedError: if the record cannot be replayed here.
    """
    try:
        return Replayer(history, finder, tolerance, trust_task_code).replay(count, progress)
    except OtherPromptsError as error:
        if history.get_lock(error.attempt).methods.get("tasks") == tasks.VERSION:
            raise
        raise NotCheckedError(
            f"{error} The run used an older version of its task, whose prompts have since been "
            "corrected. Replay it with the release that recorded it."
        ) from None
    except InputError as error:
        raise NotCheckedError(str(error)) from None


def find_earlier_attempts(history: History, attempt: Attempt) -> dict[str, Attempt]:
    """Return the sealed attempt of each run that `attempt` reads, by run name.

    Raises:
        RecordError: if one of those runs has no sealed attempt before `attempt`.
    """
    attempts = {}
    for name in history.get_run(attempt).after:
        earlier = history.find_sealed_attempt(history.get_lock(attempt), name)
        if earlier is None or earlier.number > attempt.number:
            raise RecordError(
                f'{attempt.directory} reads the run "{name}", which was not sealed before it.'
            )
        attempts[name] = earlier
    return attempts


def create_float32_backend(model: PreTrainedModel, decode: Decode) -> ReferenceBackend:
    """The weights keep the values that they have in the locked dtype."""
    return ReferenceBackend(model.float(), decode)


class Replayer:
    """The steps of `replay_record`. Creating it recomputes every fit."""

    def __init__(
        self, history: History, finder: ModelFinder, tolerance: float | None, trust_task_code: bool
    ) -> None:
        self.history, self.finder, self.comparison = history, finder, ReplayComparison()
        self.replays: dict[int, AttemptReplay] = {}
        self.create_backend = create_float32_backend
        self._backends: dict[str, Backends] = {}
        for attempt in history.record.attempts:
            if attempt.state == "sealed" and not attempt.imported and not history.is_pilot(attempt):
                self._add_attempt(attempt, tolerance, trust_task_code)
        if not self.replays:
            raise NotCheckedError(
                "The record has no sealed harness run. Imported results cannot be replayed."
            )
        self.fit_rows = sorted({row for r in self.replays.values() for row in r.check_fits()})
        self.gates = list_gate_versions(history)
        self.entries = [entry for version in self.gates for entry in version.entries]
        contrasts = (cell.contrast for entry in self.entries for cell in entry.cells)
        self.contrasts = list(dict.fromkeys(contrasts))
        self.fitted_contrasts = {c for c in self.contrasts if any(map(self._is_fitted, c.strata))}

    def replay(self, count: int | None, progress: Progress) -> Replay:
        rng = random.SystemRandom()
        sample = self.draw_sample(count, rng)
        rows, dependencies = self.add_dependencies(sample.rows)
        for number, replay in self.replays.items():
            self.replay_attempt(number, rows, dependencies, progress)
            is_precise = has_float32_residual(self.history, replay.results.attempt)
            replay.check_outliers(self.get_backends(number), rounds_everything=not is_precise)
        discrepancies, families = self.measure_errors(rows)
        families.check()
        self._backends.clear()
        is_census = len(sample.rows) == sample.population
        exact_count = check_exact_batches(
            self.history, self.replays, self.finder, sample.rows, progress, is_census
        )

        comparison, token_count = self.comparison, self.comparison.token_count
        attempts = [replay.results.attempt for replay in self.replays.values()]
        adapter_paths = (path for a in attempts for path in a.files if "/adapters/" in path)
        return Replay(
            sampled=len(sample.rows),
            population=sample.population,
            detectable_share=sample.detectable_share,
            confidence=CONFIDENCE,
            cells=sum(bool(contrast.strata) for contrast in self.contrasts),
            cells_sampled=sum(bool(d.item_count) for d in discrepancies.values()),
            instances=comparison.row_count,
            token_evaluations=token_count,
            top_token_agreement=1 - comparison.near_tie_count / token_count
            if token_count
            else None,
            near_ties=comparison.near_tie_count,
            max_relative_logit_error=comparison.max_logit_error,
            max_relative_array_error=comparison.max_array_error,
            refits=comparison.fit_count,
            fit_rows=len(self.fit_rows),
            fit_rows_replayed=sum(
                row in rows[number, stage] for number, stage, row in self.fit_rows
            ),
            tolerances={r.results.attempt.run: r.tolerance for r in self.replays.values()},
            same_environment=all(is_same_environment(self.history, a) for a in attempts),
            exact_batches=exact_count,
            gates=bound_gates(self.gates, discrepancies, len(sample.rows), sample.population),
            signed_errors=families.signed_errors,
            adapters_taken_as_given=sorted({path.split("/")[3] for path in adapter_paths}),
        )

    def draw_sample(self, count: int | None, rng: random.Random) -> ReplaySample:
        stages = []
        for number, replay in self.replays.items():
            for name, stage in replay.stages.items():
                items, size = replay.results.get_item_indices(stage), stage.grid.size
                first_rows = np.arange(len(items)) * size
                stages.append(Stratum(number, name, items, first_rows, np.arange(size)))
        deciding = dict.fromkeys(entry.deciding.contrast for entry in self.entries)
        cells = ([c.strata for c in group if c.strata] for group in (self.contrasts, deciding))
        return draw_sample(count, stages, next(cells), next(cells), self.fit_rows, rng)

    def add_dependencies(self, sampled: Iterable[RowKey]) -> tuple[RowsByStage, set[RowKey]]:
        """Return `sampled` with every row that those rows read, and the latter on their own."""
        rows: dict[tuple[int, str], set[int]] = defaultdict(set)
        dependencies: set[RowKey] = set()
        for number, stage, row in sampled:
            rows[number, stage].add(row)
        for number, replay in reversed(self.replays.items()):
            for name in reversed(replay.stages):
                for key in replay.find_dependencies(name, rows[number, name]):
                    dependencies.add(key)
                    rows[key[:2]].add(key[2])
        return rows, dependencies

    def replay_attempt(
        self, number: int, rows: RowsByStage, dependencies: set[RowKey], progress: Progress
    ) -> None:
        """Replay those of `rows` that belong to attempt `number`, stage by stage."""
        replay = self.replays[number]
        label, done = f"replay: {replay.results.attempt.run}", 0
        total = sum(len(rows[number, name]) for name in replay.stages)
        for name in replay.stages:
            for chunk in batched(sorted(rows[number, name]), CHUNK_ROWS, strict=False):
                progress(label, done, total)
                retained = {row for row in chunk if (number, name, row) in dependencies}
                replay.replay_rows(name, chunk, self.get_backends(number), retained)
                progress(label, done := done + len(chunk), total)

    def measure_errors(
        self, rows: RowsByStage
    ) -> tuple[dict[CellContrast, Discrepancy], BiasFamilies]:
        """Return each gated cell's discrepancy and the tests of bias, on these replayed `rows`."""
        replayed, families = {}, BiasFamilies()
        for number, replay in self.replays.items():
            run = self.history.get_run(replay.results.attempt)
            for name, stage in replay.stages.items():
                indices, measures = sorted(rows[number, name]), replay.context.replayed_measures
                values = np.array([measures[name][index] for index in indices], dtype=np.float64)
                replayed[number, name] = StageReplay(
                    np.array(indices, np.int64),
                    values.reshape(len(indices), len(stage.measures)),
                    np.array([replay.input_keys[name, index] for index in indices], np.int64),
                )
                if stage.reads_a_model and indices:
                    families.add_stage(run, replay.results, stage, replayed[number, name])
        discrepancies = {
            c: replace(c.measure_discrepancy(replayed), is_fitted=c in self.fitted_contrasts)
            for c in self.contrasts
        }
        families.add_gates(self.entries, discrepancies)
        return discrepancies, families

    def get_backends(self, number: int) -> Backends:
        """Return the models of attempt `number`. Only one run's models are in memory at a time."""
        attempt = self.history.record.attempts[number - 1]
        run, task = self.history.get_run(attempt), self.replays[number].task
        key = compute_digest([run.models, run.adapters, number if task.trains_adapters else None])
        if key not in self._backends:
            self._backends = {key: self.finder.create_pool(run, self.create_backend)}
        return self._backends[key]

    def _is_fitted(self, stratum: Stratum) -> bool:
        """Return whether the measures of `stratum` are the output of a fit of 16-bit rows."""
        replay = self.replays[stratum.attempt]
        if get_coarsest_dtype([self.history.get_run(replay.results.attempt)]) == "float32":
            return False
        rows = stratum.first_rows[0] + stratum.conditions
        return any(replay.reads_fitted_values(stratum.stage, int(row)) for row in rows)

    def _add_attempt(
        self, attempt: Attempt, tolerance: float | None, trust_task_code: bool
    ) -> None:
        history, run = self.history, self.history.get_run(attempt)
        task = load_attempt_task(history, attempt, trust_task_code)
        dtypes = {model.dtype for model in run.models.values()}
        if not dtypes or not dtypes <= TOLERANCE_CAPS.keys():
            raise RecordError(f'The locked run "{attempt.run}" has no model of a known dtype.')
        models = self.finder.create_pool(run, create_float32_backend)
        cap = max(map(TOLERANCE_CAPS.__getitem__, dtypes))
        if dtypes == {"float32"} and is_same_environment(history, attempt):
            cap = SAME_ENVIRONMENT_CAP
        earlier = find_earlier_attempts(history, attempt)
        self.replays[attempt.number] = AttemptReplay(
            task,
            history.get_lock(attempt).seed,
            history.get_results(attempt),
            models,
            {
                name: self.replays[other.number]
                for name, other in earlier.items()
                if not other.imported
            },
            self.comparison,
            min(cap, tolerance or cap),
        )
