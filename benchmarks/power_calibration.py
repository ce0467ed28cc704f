"""Compare the power that `prereg.power` predicts with the share of verdicts that pass.

    python -m benchmarks.power_calibration [CELLS]

For each design, one study holds all trials as levels of the factor `trial`, and goes through
`lock`, `import` and `verdict`.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import prereg
from benchmarks.simulated_studies import FULL_GATE, PAIRED_TEST, write_study
from prereg.analysis.scenario_builder import ValueKind

RESAMPLES = 2000


class Design(NamedTuple):
    values: ValueKind
    cluster_count: int
    cluster_size: int
    level_count: int
    effect: float
    icc: float


DESIGNS = (
    Design("normal", 12, 5, 1, 0.6, 0.3),
    Design("normal", 50, 1, 1, 0.35, 0.0),
    Design("normal", 30, 1, 10, 0.65, 0.0),
    Design("normal", 600, 1, 1, 0.1, 0.0),
    Design("binary", 150, 1, 1, 0.14, 0.0),
    Design("binary", 40, 1, 1, 0.25, 0.0),
)


def draw_scores(design: Design, trial_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return items x trials x levels x models. A 0/1 baseline has the accuracy 0.7."""
    shape = (design.cluster_count * design.cluster_size, trial_count, design.level_count)
    if design.values == "binary":
        return 1.0 * (rng.random((*shape, 2)) < [0.7, 0.7 + design.effect])
    between = rng.standard_normal((design.cluster_count, *shape[1:])).repeat(design.cluster_size, 0)
    noise = np.sqrt(design.icc) * between + np.sqrt(1 - design.icc) * rng.standard_normal(shape)
    return np.stack([np.zeros(shape), design.effect + noise], axis=-1)


def write_trials(study: Path, design: Design, scores: np.ndarray) -> Path:
    """Write a study whose gate is corrected within each trial, and return its results file."""
    for_each = ["trial", "level"]
    test = {"name": "gain", "measure": "score", "for_each": for_each, **PAIRED_TEST}
    family = {"resamples": RESAMPLES, "correct_within": "trial", "tests": [test]}
    gates = {"wins": {"for_each": for_each, "require": FULL_GATE}}
    factors = [*for_each, "model"]
    return write_study(study, factors, {"score": scores}, family, gates, design.cluster_size)


def compare_power(design: Design, cell_count: int, directory: Path) -> tuple[float, float]:
    """Return the predicted power of `design`, and its realized power in `cell_count` cells."""
    scores = draw_scores(design, cell_count // design.level_count, np.random.default_rng(0))
    write_trials(planned := directory / "planned", design, scores[:, :1])
    spread = float(np.diff(scores).std())
    predicted = prereg.power(
        planned, effect=design.effect, spread=spread, icc=design.icc, values=design.values
    )
    results = write_trials(study := directory / "trials", design, scores)
    prereg.lock(study)
    prereg.import_results(study, results)
    passes = [gate.verdict == "pass" for gate in prereg.verdict(study).gates]
    return float(np.mean([gate.power for gate in predicted.gates])), float(np.mean(passes))


def main(cell_count: int) -> None:
    """Print both powers of each design, in percent."""
    print("| values | clusters x items | levels | predicted | realized |\n" + "| --- " * 5 + "|")
    for design in DESIGNS:
        with tempfile.TemporaryDirectory() as directory:
            predicted, realized = compare_power(design, cell_count, Path(directory))
        size = f"{design.cluster_count} x {design.cluster_size} | {design.level_count}"
        print(
            f"| {design.values} | {size} | {100 * predicted:.1f} | {100 * realized:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3000)
