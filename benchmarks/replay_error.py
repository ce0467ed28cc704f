"""How often replay fails an honest record, and how often it detects a forged one.

    python -m benchmarks.replay_error [--dtype DTYPE] [--audits N] [STUDY]

It runs the `demo` template in DTYPE, unless STUDY is a finished study with a steering sweep. Each
forgery raises the logits of the arm `pc1`, recomputes every hash, and names another device.
"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.replay_audits import SimulatedAudits
from benchmarks.subject import get_subject
from tests.support import studies
from tests.support.forged_results import replace_device_name, shift_margins
from tests.support.forgery import Forgery

# The mean shift of the arm in nats, and the sample that should detect it.
FORGERIES = ((0.05, 200), (0.01, 2000))


def run_demo(study, dtype):
    def edit_plan(plan):
        # A model with random weights knows no fact, so every item is taken.
        plan["runs"]["control"] |= {"eligible": "all"}
        plan["runs"]["control"]["model"]["dtype"] = dtype

    studies.write_template_study(study, "demo", {"135M": get_subject().directory}, edit=edit_plan)
    return studies.lock_and_run_study(study)


def forge_arm(study, target, shift, period):
    """Copy `study` to `target`, and shift one in `period` rows of `pc1` by `period * shift`."""
    rng = np.random.default_rng(0)

    def get_shifts(rows):
        indices = rng.permutation(np.flatnonzero(rows.arm == "pc1"))[::period]
        return np.isin(np.arange(len(rows)), indices) * period * shift

    forgery = Forgery(shutil.copytree(study, target))
    return shift_margins(replace_device_name(forgery), get_shifts).write_record()


def print_errors(audits):
    """Print the honest error of the steering effect over every row, in nats."""
    (replay,) = audits.replays.values()
    measures, rows = replay.stages["sweep"].measures, replay.context.replayed_measures["sweep"]
    replayed = np.array([rows[row][measures.index("effect")] for row in sorted(rows)])
    errors = replay.results.read_values("effect").ravel() - replayed
    print(
        f"Honest error of `effect`, {len(errors):,} rows: RMS {np.sqrt(np.mean(errors**2)):.2g},"
        f" mean {errors.mean():+.1g}, largest {np.abs(errors).max():.2g}. Largest relative error:"
        f" {audits.comparison.max_logit_error:.2g} in logits,"
        f" {audits.comparison.max_array_error:.2g} in states.\n"
    )


def print_failures(record, audits, count, audit_count):
    rng = random.Random(0)
    tests = Counter(audits.audit(count, rng) for _ in range(audit_count))
    failures = f"{audit_count - tests[None]} of {audit_count}"
    print(f"| {record} | {count} | {failures} | {tests['mean']} | {tests['outlier']} |", flush=True)


def measure_rates(study, scratch, audit_count, memory):
    honest = SimulatedAudits(study, memory)
    print_errors(honest)
    print(
        "| record | --replay | audits failed | by the mean | by an outlier |\n" + "| --- " * 5 + "|"
    )
    for _, count in FORGERIES:
        print_failures("honest", honest, count, audit_count)
    for period in (1, 10):
        for shift, count in FORGERIES:
            forged = forge_arm(study, Path(scratch, f"{shift}-{period}"), shift, period)
            record = f"{period * shift:g} nats on {1 / period:.0%} of an arm"
            print_failures(record, SimulatedAudits(forged, memory), count, audit_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", type=Path)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16"))
    parser.add_argument("--audits", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        finished = arguments.study or run_demo(Path(directory, "honest"), arguments.dtype)
        measure_rates(finished, directory, arguments.audits, {})
