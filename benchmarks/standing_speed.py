"""Time item matching and standing at two sizes. Ten times the size may take twelve times as long.

No other tool does these jobs, so each row gives its growth from the smaller size.
"""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import prereg
from benchmarks.timing import Comparison
from prereg.api.import_results import import_compiled_plan
from prereg.plan.compiler import compile_plan
from prereg.readers import Dialect
from prereg.study.history import History

PILOT_SHARE = 0.2
ITEMS_PER_RUN = 200


def write_items(path: Path, item_count: int, seed: int) -> None:
    """Write `item_count` distinct questions, of which 40% share one answer."""
    numbers = np.random.default_rng(seed).integers(10**12, size=item_count)
    questions = [f"What is the successor of the number {number}?" for number in numbers]
    answers = [
        "None of the above" if i % 5 < 2 else f"It is {n + 1}" for i, n in enumerate(numbers)
    ]
    frame = pd.DataFrame({"id": range(item_count), "question": questions, "answer": answers})
    frame.to_csv(path, index=False)


def write_plan(study: Path, run_names: list[str], **item_keys: float) -> None:
    """Write a plan with one imported run, family and gate for each of `run_names`."""
    plan: dict[str, Any] = {"prereg": 1, "runs": {}, "families": {}, "gates": {}}
    for name in run_names:
        items = {"path": f"{name}.csv", **item_keys}
        plan["runs"][name] = {"task": "import", "items": items, "measures": ["score"]}
        tests = [{"name": "mean", "measure": "score"}]
        plan["families"][name] = {"run": name, "resamples": 1000, "tests": tests}
        plan["gates"][name] = {"families": [name], "require": ["ci_low > 0"]}
    (study / "prereg.yaml").write_text(json.dumps(plan))


def import_scores(study: Path, run_names: list[str]) -> None:
    """Import independent scores into each of `run_names`. The plan is compiled only once."""
    history = History.from_study(study)
    plan = compile_plan(study, history, hash_models=False)
    for name in run_names:
        scores = np.random.default_rng(len(history.record.attempts)).normal(1, 1, ITEMS_PER_RUN)
        frame = pd.DataFrame({"id": range(ITEMS_PER_RUN), "score": scores})
        import_compiled_plan(history, plan, name, [frame], Dialect())


def time_pilot_check(study: Path, item_count: int) -> float:
    """Return the CPU seconds of `check` with a pilot share, on `item_count` items."""
    write_items(study / "eval.csv", item_count, 0)
    write_plan(study, ["eval"], pilot=PILOT_SHARE)
    start = time.process_time()
    result = prereg.check(study)
    seconds = time.process_time() - start
    assert result.runs[0].set_aside == PILOT_SHARE * item_count
    return seconds


def time_amended_verdict(study: Path, run_count: int) -> float:
    """Return the CPU seconds of `verdict`, where an amendment added half of `run_count` runs."""
    names = [f"run{index}" for index in range(run_count)]
    for index, name in enumerate(names):
        write_items(study / f"{name}.csv", ITEMS_PER_RUN, index)
    write_plan(study, names[: run_count // 2])
    prereg.lock(study)
    import_scores(study, names[: run_count // 2])
    write_plan(study, names)
    prereg.amend(study, reason="more benchmarks")
    import_scores(study, names[run_count // 2 :])
    start = time.process_time()
    verdict = prereg.verdict(study)
    seconds = time.process_time() - start
    assert all(map(verdict.confirms, names))
    return seconds


def compare_sizes(job: str, time_size: Callable[[Path, int], float], size: int) -> Comparison:
    """Time `time_size` at `size` and at ten times that. A first call loads the modules."""
    seconds = []
    for count in (size, size, 10 * size):
        with TemporaryDirectory() as directory:
            seconds.append(time_size(Path(directory), count))
    note = f"CPU time; {seconds[2] / seconds[1]:.1f} times that at a tenth of the size"
    return Comparison(job.format(10 * size), seconds[2], note=note)


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    """Yield both jobs. `quick` uses smaller sizes."""
    job = "`check` with `pilot: 0.2`, {:,} items"
    yield compare_sizes(job, time_pilot_check, 1000 if quick else 10_000)
    job = "`verdict` after an amendment, {:,} runs"
    yield compare_sizes(job, time_amended_verdict, 4 if quick else 10)
