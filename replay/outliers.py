"""Hold the largest errors of a 16-bit run to what rounding does to those same requests.

A tolerance that admits every honest model is several nats wide, and a test of the mean has little
power against a few large errors. So the requests with the largest errors are read again under
simulated rounding, which measures the honest standard deviation of each of their log-probabilities.
The arrays that a stage keeps, which its fits read, are held to the norm of their simulated errors.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import attrgetter
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from harness.spec.requests import TOKEN_COLUMNS, Reading, Request, Vectors
from replay.comparison import LOGIT_COLUMNS, ReplayedTokens, compute_relative_error, get_logits

MAX_SUSPECTS = 4
SIMULATION_COUNT = 32
# After this many simulations, an error below this many standard deviations needs no more of them.
EARLY_STOPS = {3: 4.0, 10: 5.0}
# The limit is the normal quantile that all of an attempt's errors stay below with this probability
# of an exception, times a factor for the uncertainty of a simulated standard deviation.
ALPHA, LIMIT_FACTOR = 1e-4, 1.12
MIN_ERROR_COUNT = 1000
# In nats. A smaller error is float32's own, whatever the simulation gives.
MIN_DEVIATION = 1e-4
# The score of an array whose error has the norm of its simulated errors. The limit is then about
# four times that norm, since a few directions can dominate an error.
ARRAY_SCORE = 1.5


@dataclass(frozen=True, eq=False)
class Suspect:
    """One request of a row, with its stored and replayed readings."""

    stage: str
    row: int
    request: Request
    stored: Reading
    replayed: Reading

    @cached_property
    def errors(self) -> NDArray[np.float64]:
        """Stored less replayed, for each log-probability in the readings."""
        return _get_log_probs(self.stored) - _get_log_probs(self.replayed)

    @property
    def shortfall(self) -> float:
        """The largest logit error that is needed to explain a generated token."""
        sequences = (s for s in self.replayed.sequences if isinstance(s, ReplayedTokens))
        return max((tokens.shortfall for tokens in sequences), default=0.0)

    @cached_property
    def largest_error(self) -> float:
        return max(float(np.abs(self.errors).max(initial=0)), self.shortfall)

    @cached_property
    def array_errors(self) -> dict[str, NDArray[np.float64]]:
        """The relative norm of the error in each layer of each stored array."""
        return {
            name: _measure_layer_errors(array, self.replayed.arrays[name])
            for name, array in self.stored.arrays.items()
        }

    @cached_property
    def largest_array_error(self) -> float:
        return max((float(errors.max()) for errors in self.array_errors.values()), default=0.0)


def select_suspects(candidates: Sequence[Suspect], count: int) -> list[Suspect]:
    """Return the `count` `candidates` with the largest errors in tokens, and in arrays."""
    groups = (
        heapq.nlargest(count, filter(get_error, candidates), key=get_error)
        for get_error in map(attrgetter, ("largest_error", "largest_array_error"))
    )
    return list(dict.fromkeys(chain.from_iterable(groups)))


def score_suspect(suspect: Suspect, simulate: Callable[[int], list[Reading]]) -> tuple[float, str]:
    """Return the largest error of `suspect` in honest standard deviations, and its description.

    `simulate(count)` returns `count` readings of its request, each rounded differently.
    """
    simulated: list[Reading] = []
    for count in (*EARLY_STOPS, SIMULATION_COUNT):
        simulated += simulate(count - len(simulated))
        score, description = max(_iter_scores(suspect, simulated))
        if score < EARLY_STOPS.get(count, 0):
            break
    return score, description


def measure_simulated_error(exact: Reading, simulated: Sequence[Reading]) -> float:
    """Return the largest relative error against `exact` of a logit or a layer in `simulated`."""
    pairs: list[tuple[Vectors, Vectors]] = []
    for reading in simulated:
        sequences = (map(get_logits, r.sequences) for r in (reading, exact))
        pairs += zip(*sequences, strict=True)
        for name, array in reading.arrays.items():
            pairs += zip(np.atleast_2d(array), np.atleast_2d(exact.arrays[name]), strict=True)
    return max((compute_relative_error(*pair) for pair in pairs), default=0.0)


def compute_score_limit(error_count: int) -> float:
    """Return the lowest score that rounding cannot explain in any of `error_count` errors."""
    return -LIMIT_FACTOR * NormalDist().inv_cdf(ALPHA / 2 / max(error_count, MIN_ERROR_COUNT))


def _iter_scores(suspect: Suspect, simulated: Sequence[Reading]) -> Iterator[tuple[float, str]]:
    if len(suspect.errors):
        exact = _get_log_probs(suspect.replayed)
        variances = np.mean([(_get_log_probs(r) - exact) ** 2 for r in simulated], axis=0)
        typical = max(float(np.sqrt(variances.mean())), MIN_DEVIATION)
        deviations = np.maximum(np.sqrt(variances), typical)
        score = max(float(np.abs(suspect.errors / deviations).max()), suspect.shortfall / typical)
        yield score, f"a log-probability is off by {suspect.largest_error:.2g} nats"
    for name, errors in suspect.array_errors.items():
        exact_array = suspect.replayed.arrays[name]
        squares = [_measure_layer_errors(r.arrays[name], exact_array) ** 2 for r in simulated]
        ratios = errors / np.maximum(np.sqrt(np.mean(squares, axis=0)), MIN_DEVIATION)
        description = f'its array "{name}" is off by {errors[ratios.argmax()]:.1%} of its norm'
        yield ARRAY_SCORE * float(ratios.max()), description


def _measure_layer_errors(actual: Vectors, exact: Vectors) -> NDArray[np.float64]:
    """Return the norm of `actual - exact` over that of `exact`, for each layer."""
    shape = len(exact) if exact.ndim > 1 else 1, -1
    errors, values = (
        np.linalg.norm(np.nan_to_num(array, posinf=0, neginf=0).reshape(shape), axis=1)
        for array in (actual.astype(np.float64) - exact, exact.astype(np.float64))
    )
    return np.asarray(errors / np.maximum(values, MIN_DEVIATION))


def _get_log_probs(reading: Reading) -> NDArray[np.float64]:
    """Return the log-probability of each scored, top, runner-up and watched token."""
    parts = [np.empty(0)]
    for tokens in reading.sequences:
        logits = np.hstack([tokens.table[:, LOGIT_COLUMNS], tokens.table[:, len(TOKEN_COLUMNS) :]])
        parts.append((logits.astype(np.float64) - tokens.log_z[:, None]).ravel())
    log_probs = np.concatenate(parts)
    return np.where(np.isfinite(log_probs), log_probs, 0.0)
