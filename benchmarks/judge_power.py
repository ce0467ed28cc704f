"""False passes and power of a biased judge: uncorrected, corrected, and the labels alone.

    python -m benchmarks.judge_power [TRIALS]

Each study has 200 clusters of 5 items, of which 20 clusters have reference labels.
"""

import sys
from dataclasses import replace

import numpy as np

from benchmarks.calibration.processes import draw_judge
from benchmarks.calibration.studies import Study
from stats.catalog import evaluate
from stats.sample import Options, Sample

CLUSTERS = np.repeat(np.arange(200), 5)[None]
EFFECT = 0.31  # in SDs; a t test on the labels alone then has a power of about 50%


def select_labels(sample: Sample) -> Sample:
    """Return the reference labels of `sample` as a sample of their own."""
    indices = np.flatnonzero(sample.columns["labelled"][0, 0])
    labels = replace(sample, values=sample.columns["corrected_by"], columns={})
    return labels.select_items(indices, CLUSTERS[:, indices] // 10)


def compute_pass_rate(statistic: str, samples: list[Sample]) -> float:
    """Return the share of `samples` that pass `ci_low > 0` and `p < 0.05`."""
    results = evaluate(statistic, samples, Options(resamples=999))
    return float(np.mean([(r.ci_low or 0) > 0 and (r.p or 1) < 0.05 for r in results]))


def main(trial_count: int = 2000) -> None:
    study = Study(CLUSTERS, np.random.default_rng(0))
    print("| true effect | judge alone | corrected judge | labels alone |")
    for effect in (0.0, EFFECT):
        samples = [draw_judge(study, effect=effect) for _ in range(trial_count)]
        rates = (
            compute_pass_rate("mean", samples),
            compute_pass_rate("corrected_mean", samples),
            compute_pass_rate("mean", [select_labels(sample) for sample in samples]),
        )
        print(f"| {effect} SD |", " | ".join(f"{rate:.1%}" for rate in rates), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
