"""How often one cell's default interval excludes the truth in each direction, and its power."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.calibration.processes import PROCESSES, Process
from benchmarks.calibration.studies import Study, draw_clusters
from stats.catalog import evaluate
from stats.sample import Options

RESAMPLES = 999
TRIALS_PER_DESIGN = 10
EFFECT_SIZE = 2.8  # in standard errors; a z test with known variance then has 80% power


@dataclass(frozen=True)
class ErrorRates:
    """Shares of all trials. A trial without an interval passes no gate."""

    too_high: float
    too_low: float
    power: float

    def exceeds(self, bound: float) -> bool:
        """Return whether either direction's error rate is above `bound`."""
        return max(self.too_high, self.too_low) > bound


def compute_truth(process: Process) -> float:
    """Return the value of the statistic in the population of `process`."""
    if process.truth is not None:
        return process.truth
    population = process.generate(Study(np.arange(400_000)[None], np.random.default_rng(0)))
    (result,) = evaluate(process.statistic, [population], Options(interval="none", test="none"))
    assert result.estimate is not None
    return result.estimate


def simulate_cell(
    process: Process, truth: float, layout: str, cluster_count: int, trial_count: int
) -> ErrorRates:
    """Return the error rates of `process` in `trial_count` studies."""
    name = f"{process.statistic} {process.description} {layout} {cluster_count} {trial_count}"
    rng, results = np.random.default_rng(zlib.crc32(name.encode())), []
    for seed in range(trial_count // TRIALS_PER_DESIGN):
        study = Study(draw_clusters(layout, cluster_count, rng), rng)
        samples = [process.generate(study) for _ in range(TRIALS_PER_DESIGN)]
        results += evaluate(process.statistic, samples, Options(seed, RESAMPLES, test="none"))
    estimates, lows, highs = np.array([(r.estimate, r.ci_low, r.ci_high) for r in results], float).T
    effect = EFFECT_SIZE * np.nanstd(estimates)
    power = (np.mean(lows > truth - effect) + np.mean(highs < truth + effect)) / 2
    return ErrorRates(float(np.mean(lows > truth)), float(np.mean(highs < truth)), float(power))


def measure_cell(
    process: Process, truth: float, layout: str, cluster_count: int, trial_count: int
) -> str:
    """Return one entry of the table. An entry above its bound is measured again, more exactly."""
    rates = simulate_cell(process, truth, layout, cluster_count, trial_count)
    if rates.exceeds(process.max_error_rate):
        rates = simulate_cell(process, truth, layout, cluster_count, 4 * trial_count)
    entry = f"{100 * rates.too_high:.1f} / {100 * rates.too_low:.1f} ({100 * rates.power:.0f})"
    return f"{cluster_count}: " + (
        f"**{entry}**" if rates.exceeds(process.max_error_rate) else entry
    )


def iter_cell_rows(words: Sequence[str], trial_count: int) -> Iterator[list[str]]:
    """Yield a row for each process and layout whose name contains all the `words`."""
    for process in PROCESSES:
        for layout in process.layouts.split():
            row = [process.statistic, process.description, layout]
            if all(word in " ".join(row) for word in words):
                truth = compute_truth(process)
                entries = (
                    measure_cell(process, truth, layout, cluster_count, trial_count)
                    for cluster_count in process.cluster_counts
                )
                yield [*row, "; ".join(entries)]
