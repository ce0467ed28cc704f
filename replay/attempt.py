"""Replay chosen rows of one attempt: rebuild them from the lock, read them, and compare.

Each row gets two results. Its stored tokens are teacher-forced, and compared with the ledger. Its
replayed measures are those of a float32 run: they use the replayed results of earlier rows, and
where float32 would have generated other tokens, the response is generated again.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from harness.models.pool import ModelPool
from harness.results.encoding import hash_prompts
from harness.results.reader import AttemptResults, NeedsModelError
from harness.spec.requests import Ids, Reading, Request
from harness.spec.rows import Row
from harness.task_api.stage_calls import build_row_requests
from harness.task_api.task import Stage, Task
from ledgers.attempts import Attempt
from ledgers.errors import RecordError
from ledgers.paths import get_fit_path
from replay.comparison import (
    TOLERANCE_CAPS,
    InputMismatchError,
    MismatchError,
    ReplayComparison,
    ReplayedTokens,
)
from replay.context import ReplayContext, TrackingContext
from replay.measures import ROUNDING, compare_measures, compute_row_measures
from replay.outliers import (
    MAX_SUSPECTS,
    SIMULATION_COUNT,
    Suspect,
    compute_score_limit,
    measure_simulated_error,
    score_suspect,
    select_suspects,
)
from replay.sampling import RowKey
lazy from replay.reference import ReferenceBackend
lazy from replay.rounding import has_experts, simulate_rounding

# A fit is recomputed from the stored arrays, so only the solver's rounding separates the two.
FIT_TOLERANCE = 1e-3
# For a measure of arrays that the ledger does not keep, as a multiple of the logit tolerance.
UNKEPT_TOLERANCE_FACTOR = 10
# For the arrays of a 16-bit run. One element of a hidden state varies more than a logit does.
ARRAY_TOLERANCE_FACTOR = 2

type Backends = ModelPool[ReferenceBackend]


class OtherPromptsError(RecordError):
    """A stored row of `attempt` answers other tokens than the task builds from the lock."""

    def __init__(self, message: str, attempt: Attempt) -> None:
        super().__init__(message)
        self.attempt = attempt


@dataclass(frozen=True, eq=False)
class _StoredRow:
    index: int
    row: Row
    requests: Sequence[Request]
    readings: Sequence[Reading]


class AttemptReplay:
    """The replay of `results`, which `task` produced with `seed`.

    models:    the run's models, of which only the tokenizers are used
    earlier:   the replays of the task's earlier runs, by run name
    tolerance: the largest relative error of a logit or an array
    """

    def __init__(
        self,
        task: Task,
        seed: int,
        results: AttemptResults,
        models: Backends,
        earlier: Mapping[str, AttemptReplay],
        comparison: ReplayComparison,
        tolerance: float,
    ) -> None:
        self.seed, self.results, self.models, self.earlier = seed, results, models, earlier
        self.task, self.comparison, self.tolerance = task, comparison, tolerance
        self.stages = {stage.name: stage for stage in task.stages()}
        self.suspects: list[Suspect] = []
        self.max_suspects, self.error_count = MAX_SUSPECTS, 0
        # By stage and row. Rows have equal keys if their requests differ at most in their edits.
        self.input_keys: dict[tuple[str, int], int] = {}
        self.stored_context = self._create_tracking_context(set())
        runs = {name: replay.context for name, replay in earlier.items()}
        self.context: ReplayContext = ReplayContext(results, seed, models.prompter, runs)

    def check_fits(self) -> set[RowKey]:
        """Recompute every fit from the stored rows, and return the rows that the fits read.

        Raises:
            RecordError: if a stored fit is not the recomputed one.
        """
        context = self._create_tracking_context(set())
        for name, stage in self.stages.items():
            if stage.fit is None:
                continue
            stored, refitted = self.results.fitted(name), stage.fit(context)
            try:
                if names := sorted(stored.keys() ^ refitted.keys()):
                    raise MismatchError(f'only one of them has the array "{names[0]}"')
                for key, array in refitted.items():
                    ReplayComparison().compare_array(
                        key, stored[key], np.asarray(array), FIT_TOLERANCE
                    )
            except MismatchError as error:
                path = get_fit_path(self.results.attempt.directory, name)
                raise RecordError(f"{path} is not the fit of its locked rows: {error}.") from None
            self.comparison.fit_count += 1
        return context.accessed_rows

    def find_dependencies(self, stage_name: str, indices: Collection[int]) -> set[RowKey]:
        """Return the earlier rows that the task reads for the rows `indices` of a stage."""
        stage, context = self.stages[stage_name], self._create_tracking_context(set())
        for index in sorted(indices):
            stored = self._load_row(stage, index, context)
            with suppress(NeedsModelError):
                compute_row_measures(stage, index, stored.row, stored.readings, context)
        return context.accessed_rows

    def reads_fitted_values(self, stage_name: str, index: int) -> bool:
        """Return whether row `index` of a stage takes its measures from a fit, with no model."""
        stage, context = self.stages[stage_name], self._create_tracking_context(set())
        if stage.reads_a_model:
            return False
        (row,) = context.iter_rows(stage, index, index + 1)
        compute_row_measures(stage, index, row, [], context)
        return context.has_read_fit

    def replay_rows(
        self,
        stage_name: str,
        indices: Sequence[int],
        backends: Backends,
        retained: Collection[int],
    ) -> None:
        """Replay the rows `indices` of a stage, and put their results in `self.context`.

        The readings of the rows in `retained` are kept too, for later rows that read them.

        Raises:
            RecordError: if a row is not what the model returns.
        """
        stage = self.stages[stage_name]
        rows = [self._load_row(stage, index, self.stored_context) for index in indices]
        pairs = [pair for r in rows for pair in zip(r.requests, r.readings, strict=True)]
        responses = [_get_response(*pair) for pair in pairs]
        answers = iter(self._read(backends, [request for request, _ in pairs], responses))
        readings = {stored: [next(answers) for _ in stored.requests] for stored in rows}
        for stored, replayed in readings.items():
            self._compare_row(stage, stored, replayed, backends)
            inputs = [
                (self.models.checkpoints[r.model], r.adapter, r.prompt, r.score, r.generate)
                for r in stored.requests
            ]
            self.input_keys[stage_name, stored.index] = hash(repr(inputs))
        self.suspects = select_suspects(self.suspects, self.max_suspects)

        diverged = {
            stored: requests
            for stored, replayed in readings.items()
            if (requests := self._find_diverged_requests(stage, stored, replayed)) is not None
        }
        requests = [request for group in diverged.values() for request in group]
        answers = iter(self._read(backends, requests, [None] * len(requests)))
        readings |= {stored: [next(answers) for _ in group] for stored, group in diverged.items()}
        for stored, replayed in readings.items():
            values = compute_row_measures(stage, stored.index, stored.row, replayed, self.context)
            self.context.replayed_measures[stage_name][stored.index] = np.array(values, np.float64)
            if stored.index in retained:
                self.context.replayed_readings[stage_name, stored.index] = replayed

    def check_outliers(self, backends: Backends, rounds_everything: bool) -> None:
        """Compare the largest errors so far with simulated rounding. See `simulate_rounding`.

        Raises:
            RecordError: if an error is larger than rounding in the run's dtype makes it.
        """
        for suspect in self.suspects:
            simulate = partial(self.simulate_readings, suspect, backends, rounds_everything)
            score, description = score_suspect(suspect, simulate)
            if score >= compute_score_limit(self.error_count):
                with self._locate_errors(self.stages[suspect.stage], suspect.row):
                    raise MismatchError(
                        f"{description}, which is {score:.0f} standard deviations of the rounding "
                        "error of this row"
                    )

    def simulate_readings(
        self, suspect: Suspect, backends: Backends, rounds_everything: bool, count: int
    ) -> list[Reading]:
        """Read the tokens of `suspect` `count` times, each with other rounding errors."""
        request = suspect.request
        if not suspect.stored.arrays:
            request = replace(request, capture=(), gradient=None, distribution=False)
        response = _get_response(request, suspect.stored)
        backend = backends.get_backend_for(request, self.context.get_adapter_files)
        dtype = backends.checkpoints[request.model].dtype
        # The engine has a float32 residual stream only where it computes no gradient.
        rounds_everything |= suspect.request.gradient is not None
        with simulate_rounding(backend.model, dtype, rounds_everything):
            return backend.read_batch([request] * count, [response] * count)

    def _create_tracking_context(self, accessed_rows: set[RowKey]) -> TrackingContext:
        runs = {name: r._create_tracking_context(accessed_rows) for name, r in self.earlier.items()}
        return TrackingContext(self.results, self.seed, self.models.prompter, runs, accessed_rows)

    @contextmanager
    def _locate_errors(self, stage: Stage, index: int) -> Iterator[None]:
        try:
            yield
        except MismatchError as error:
            path = self.results.get_part_path(self.results.find_part(stage, index))
            message = f"{path}, row {index} does not replay: {error}."
            if isinstance(error, InputMismatchError):
                raise OtherPromptsError(message, self.results.attempt) from None
            raise RecordError(message) from None

    def _load_row(self, stage: Stage, index: int, context: TrackingContext) -> _StoredRow:
        """Rebuild the requests of row `index`, and check that its stored readings answer them."""
        (row,) = context.iter_rows(stage, index, index + 1)
        requests = build_row_requests(stage, row, context, self.models)
        readings = self.results.readings(stage, index)
        with self._locate_errors(stage, index):
            if hash_prompts(requests) != self.results.get_prompt_digest(stage, index):
                raise InputMismatchError("its prompts are not those that the lock specifies")
            if len(readings) != len(requests):
                raise MismatchError(f"it has {len(readings)} readings, expected {len(requests)}")
            for request, reading in zip(requests, readings, strict=True):
                self._check_structure(request, reading)
        return _StoredRow(index, row, requests, readings)

    def _check_structure(self, request: Request, stored: Reading) -> None:
        generation, prompter = request.generate, self.models.prompter(request.model)
        expected_count = len(request.score) + (1 + bool(generation.marker) if generation else 0)
        if len(stored.sequences) != expected_count:
            raise MismatchError(
                f"it has {len(stored.sequences)} sequences, expected {expected_count}"
            )
        if generation is None:
            return
        response = stored.sequences[len(request.score)]
        ids, vocabulary_size = response.ids, prompter.config.get_text_config().vocab_size
        if not all(0 <= token < vocabulary_size for token in ids):
            raise MismatchError("it generated a token id outside the model's vocabulary")
        lengths = range(1, len(ids) + 1)
        stops = (n for n in lengths if generation.get_stop_reason(ids[:n], prompter.decode))
        if next(stops, None) != len(ids):
            raise MismatchError("its response does not end where the locked decoding ends it")
        if not generation.temperature and ids != response.top_ids:
            raise MismatchError("its greedy response has a token that is not its top token")

    def _read(
        self, backends: Backends, requests: Sequence[Request], responses: Sequence[Ids | None]
    ) -> list[Reading]:
        readings: dict[int, Reading] = {}
        for model in dict.fromkeys(request.model for request in requests):
            indices = [index for index, request in enumerate(requests) if request.model == model]
            for index in indices:
                backend = backends.get_backend_for(requests[index], self.context.get_adapter_files)
            answers = backend.read_batch(
                [requests[index] for index in indices], [responses[index] for index in indices]
            )
            readings.update(zip(indices, answers, strict=True))
        return [readings[index] for index in range(len(requests))]

    def _compare_row(
        self, stage: Stage, stored: _StoredRow, replayed: Sequence[Reading], backends: Backends
    ) -> None:
        pairs = list(zip(stored.readings, replayed, strict=True))
        for request, pair in zip(stored.requests, pairs, strict=True):
            suspect = Suspect(stage.name, stored.index, request, *pair)
            with self._locate_errors(stage, stored.index):
                self._compare_request(suspect, stage.keep, backends)
            if self.models.checkpoints[request.model].dtype != "float32":
                self.suspects.append(suspect)
                self.error_count += len(suspect.errors)
        self.comparison.row_count += bool(pairs)

        readings, tolerance = stored.readings, ROUNDING
        if not stage.keep and any(reading.arrays for reading in replayed):
            readings = [replace(reading, arrays=source.arrays) for reading, source in pairs]
            tolerance = UNKEPT_TOLERANCE_FACTOR * self.tolerance
        context = self.stored_context
        values = compute_row_measures(stage, stored.index, stored.row, readings, context)
        compare_measures(stage, stored.index, np.array([values], np.float64), context, tolerance)

    def _compare_request(self, suspect: Suspect, keeps_arrays: bool, backends: Backends) -> None:
        """Apply the tolerance, plus the effect of other experts where rounding can select them."""
        model = suspect.request.model
        dtype = self.models.checkpoints[model].dtype
        try:
            self._compare_reading(suspect, keeps_arrays, self.tolerance)
        except MismatchError:
            is_strict = dtype == "float32" or self.tolerance < TOLERANCE_CAPS[dtype]
            if is_strict or not has_experts(self.models.prompter(model).config):
                raise
            simulated = self.simulate_readings(suspect, backends, True, SIMULATION_COUNT)
            routing_error = measure_simulated_error(suspect.replayed, simulated)
            self._compare_reading(suspect, keeps_arrays, self.tolerance + routing_error)

    def _compare_reading(self, suspect: Suspect, keeps_arrays: bool, tolerance: float) -> None:
        stored, replayed = suspect.stored, suspect.replayed
        for sequences in zip(stored.sequences, replayed.sequences, strict=True):
            self.comparison.compare_tokens(*sequences, tolerance)
        if not keeps_arrays:
            return
        if stored.arrays.keys() != replayed.arrays.keys():
            raise MismatchError(
                f"it has the arrays {sorted(stored.arrays)}, expected {sorted(replayed.arrays)}"
            )
        is_16_bit = any(model.dtype != "float32" for model in self.models.checkpoints.values())
        tolerance *= ARRAY_TOLERANCE_FACTOR if is_16_bit else 1
        for name, array in stored.arrays.items():
            self.comparison.compare_array(name, array, replayed.arrays[name], tolerance)

    def _find_diverged_requests(
        self, stage: Stage, stored: _StoredRow, replayed: Sequence[Reading]
    ) -> Sequence[Request] | None:
        """Return the row's requests in a float32 run, or None if `replayed` answers those too."""
        requests = build_row_requests(stage, stored.row, self.context, self.models)
        inputs = [[(r.prompt, r.score) for r in group] for group in (requests, stored.requests)]
        sequences = (tokens for reading in replayed for tokens in reading.sequences)
        has_other_token = any(isinstance(t, ReplayedTokens) and t.shortfall for t in sequences)
        return requests if has_other_token or inputs[0] != inputs[1] else None


def _get_response(request: Request, stored: Reading) -> Ids | None:
    return stored.sequences[len(request.score)].ids if request.generate else None
