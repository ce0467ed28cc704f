"""Time the commands on large plans, in CPU seconds, at one size and at ten times that.

Ten times the size may take twelve times as long. No other tool does these jobs.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import prereg
from benchmarks.simulated_studies import FULL_GATE, PAIRED_TEST, write_study
from benchmarks.timing import Comparison

type Timings = dict[str, float]

GAIN_TEST = {"name": "gain", "measure": "score", "for_each": "level", **PAIRED_TEST}


def measure_cpu_time(job: Callable[[], object]) -> float:
    """Return the CPU seconds that `job` takes."""
    start = time.process_time()
    job()
    return time.process_time() - start


def time_levels(study: Path, level_count: int, is_attribute: bool) -> Timings:
    """Time each command on a gate with `level_count` levels of 12 items."""
    shape = (12 * level_count, 2) if is_attribute else (12, level_count, 2)
    scores = np.random.default_rng(0).normal(size=shape)
    factors, name = (["model"], "topic") if is_attribute else (["level", "model"], "level")
    family = {"resamples": 1000, "cluster": "item", "tests": [GAIN_TEST | {"for_each": name}]}
    gates = {"each": {"for_each": name, "require": ["ci_low > 0"]}}
    results = write_study(study, factors, {"score": scores}, family, gates, 12)

    def compute_verdict() -> None:
        estimates = [gate.cell.estimate for gate in prereg.verdict(study).gates]
        differences = np.diff(scores).reshape((-1, 12) if is_attribute else (12, -1))
        np.testing.assert_allclose(estimates, differences.mean(axis=1 if is_attribute else 0))

    return {
        "check": measure_cpu_time(partial(prereg.check, study)),
        "lock": measure_cpu_time(partial(prereg.lock, study)),
        "import": measure_cpu_time(partial(prereg.import_results, study, results)),
        "verdict": measure_cpu_time(compute_verdict),
    }


def time_refusal(study: Path) -> float:
    """Time `check` on 12 tests of 10,000 cells, which together exceed the limit."""
    test = GAIN_TEST | {"for_each": ["prompt", "shots"]}
    family = {"tests": [test | {"name": f"gain{index}"} for index in range(12)]}
    write_study(
        study, ["prompt", "shots", "model"], {"score": np.zeros((4, 100, 100, 2))}, family, {}
    )
    start = time.process_time()
    try:
        prereg.check(study)
    except prereg.InputError as error:
        if "the limit is" not in str(error):
            raise
        return time.process_time() - start
    raise AssertionError("`check` accepted 120,000 cells.")


def time_power(study: Path, item_count: int, cell_count: int) -> Timings:
    """Time `power` from stated figures, with 1,000 simulations and both searches."""
    scores, gates = (
        np.zeros((item_count, cell_count, 2)),
        {"each": {"for_each": "level", "require": FULL_GATE}},
    )
    write_study(study, ["level", "model"], {"score": scores}, {"tests": [GAIN_TEST]}, gates)
    effect = 3 / np.sqrt(item_count)
    return {"power": measure_cpu_time(partial(prereg.power, study, effect=effect, spread=1))}


def compare_sizes(
    label: str, time_size: Callable[[Path, int], Timings], size: int
) -> Iterator[Comparison]:
    """Time `time_size` at `size` and at a tenth of that. A first call loads the modules."""
    with TemporaryDirectory() as directory:
        sizes = enumerate((max(size // 100, 2), size // 10, size))
        _, small, large = (time_size(Path(directory, str(n)), count) for n, count in sizes)
    for command, seconds in large.items():
        note = f"CPU time; {seconds / small[command]:.1f} times that at a tenth of the size"
        yield Comparison(f"`{command}`, {size:,} {label}", seconds, note=note)


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    """Yield every scaling row. `quick` uses a fifth of the levels."""
    level_count = 2000 if quick else 10_000
    for label, is_attribute in (("levels of a factor", False), ("levels of an attribute", True)):
        yield from compare_sizes(
            label, partial(time_levels, is_attribute=is_attribute), level_count
        )
    with TemporaryDirectory() as directory:
        seconds = time_refusal(Path(directory, "study"))
    yield Comparison("refusing 120,000 cells", seconds, note="CPU time")
    yield from compare_sizes("cells", lambda study, count: time_power(study, 100, count), 100)
    yield from compare_sizes("items", lambda study, count: time_power(study, count, 1), 100_000)
