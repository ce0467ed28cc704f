"""Many audits of one record for the price of one replay.

Every row is replayed once. Each audit then draws its own sample with the verifier's sampler, and
applies the verifier's tests to the results of those rows.
"""

import random
from collections import defaultdict
from dataclasses import fields
from functools import cache, partial
from pathlib import Path

from harness.engine import Engine
from ledgers.errors import RecordError
from prereg.audit.environment import has_float32_residual
from prereg.audit.model_files import ModelFinder, find_model_directories
from prereg.audit.replayer import Replayer, create_float32_backend
from prereg.study.history import History
from replay.outliers import MAX_SUSPECTS, compute_score_limit, score_suspect, select_suspects
from replay.reference import ReferenceBackend


def get_request_key(request):
    """Return a key that equal requests share."""
    edits = tuple((hash(edit.compute_key()), edit.scale) for edit in request.edits)
    return edits, *(getattr(request, f.name) for f in fields(request) if f.name != "edit")


class MemoizedBackend(ReferenceBackend):
    """Reads each request once, in float32, and keeps its reading in `readings`.

    Requests that do not generate go through the engine, which is many times faster on a sweep and
    in float32 agrees with the reference to about 1e-5 nats.
    """

    def __init__(self, readings, model, decode):
        super().__init__(model.float(), decode)
        self.readings, self.engine = readings, Engine(self.model, decode)

    def read_batch(self, requests, generated=None):
        model, responses = self.model.name_or_path, generated or [None] * len(requests)
        keys = [
            (model, get_request_key(r), ids) for r, ids in zip(requests, responses, strict=True)
        ]
        missing = {k: r for k, r in zip(keys, requests, strict=True) if k not in self.readings}
        if scored := {key: request for key, request in missing.items() if not request.generate}:
            self.readings.update(zip(scored, self.engine.read([*scored.values()]), strict=True))
        others = [key for key in missing if key not in scored]
        answers = super().read_batch([missing[key] for key in others], [key[2] for key in others])
        self.readings.update(zip(others, answers, strict=True))
        return [self.readings[key] for key in keys]


class SimulatedAudits(Replayer):
    """Audits of the record in `study`. Records of one run can share `memory`, a dictionary.

    Raises:
        RecordError: if a row exceeds the tolerance, which would fail any audit that drew it.
    """

    def __init__(self, study, memory):
        finder = ModelFinder(find_model_directories(Path(study)))
        super().__init__(History.from_path(Path(study)), finder, None, False)
        self.memory, self.suspects = memory, defaultdict(list)
        self.create_backend = partial(MemoizedBackend, memory)
        rows, dependencies = self.add_dependencies(self.draw_sample(None, random.Random()).rows)
        for number, replay in self.replays.items():
            replay.max_suspects = 2**62
            self.replay_attempt(number, rows, dependencies, lambda *_: None)
            for suspect in replay.suspects:
                self.suspects[number, suspect.stage, suspect.row].append(suspect)
            replay.find_dependencies = _memoize_dependencies(replay.find_dependencies)
        for contrast in self.contrasts:
            contrast.measure_shift = _memoize_shifts(contrast.measure_shift)
        self.scores = {}
        self._backends.clear()
        self.create_backend = create_float32_backend

    def audit(self, count, rng):
        """Return the test that fails an audit of `count` rows, "mean" or "outlier", or None."""
        rows, _ = self.add_dependencies(self.draw_sample(count, rng).rows)
        try:
            self.measure_errors(rows)[1].check()
        except RecordError:
            return "mean"
        for number, replay in self.replays.items():
            keys = [(number, stage, row) for stage in replay.stages for row in rows[number, stage]]
            candidates = [suspect for key in keys for suspect in self.suspects[key]]
            limit = compute_score_limit(sum(len(suspect.errors) for suspect in candidates))
            suspects = select_suspects(candidates, MAX_SUSPECTS)
            # One outlier decides the audit, so those that have a score come first.
            for suspect in sorted(suspects, key=lambda suspect: suspect not in self.scores):
                if suspect not in self.scores:
                    self.scores[suspect] = self.score_suspect(number, suspect)
                if self.scores[suspect] >= limit:
                    return "outlier"
        return None

    def score_suspect(self, number, suspect):
        """Score `suspect` of attempt `number`. Each row's rounding is simulated once."""
        replay = self.replays[number]
        rounds_everything = not has_float32_residual(self.history, replay.results.attempt)
        key = "simulated", number, suspect.stage, suspect.row, get_request_key(suspect.request)
        readings, used_count = self.memory.setdefault(key, []), 0

        def simulate(count):
            nonlocal used_count
            used_count += count
            if used_count > len(readings):
                pool = self.get_backends(number)
                readings.extend(replay.simulate_readings(suspect, pool, rounds_everything, count))
            return readings[used_count - count : used_count]

        return score_suspect(suspect, simulate)[0]


def _memoize_dependencies(find_dependencies):
    find_for_row = cache(lambda stage, row: find_dependencies(stage, [row]))
    return lambda stage, rows: {key for row in rows for key in find_for_row(stage, row)}


def _memoize_shifts(measure_shift):
    shifts = {}

    def get_shift(rows, replayed):
        if (key := tuple((stratum, indices.tobytes()) for stratum, indices in rows)) not in shifts:
            shifts[key] = measure_shift(rows, replayed)
        return shifts[key]

    return get_shift
