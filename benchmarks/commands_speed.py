"""Time whole commands in new processes, on a small study and on 4.8 and 48 million rows."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
from pyarrow import csv

import prereg
from benchmarks.timing import Comparison, time_command, time_job

FACTORS = {
    "arm": ["pc1", "radial", "shuffled_layer", "isotropic", "orthogonal"],
    "block": ["early", "middle", "late"],
    "dose": [-2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2],
    "replica": list(range(9)),
    "seed": list(range(20)),
}
CONDITIONS = math.prod(map(len, FACTORS.values()))
PLAIN_VERDICT = Path(__file__).with_name("plain_verdict.py")


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    """Yield the timings. `quick` omits the largest study."""
    with tempfile.TemporaryDirectory() as directory:
        yield from _time_small_study(Path(directory))
        for items in [198] if quick else [198, 1980]:
            yield from _time_large_study(Path(directory, str(items)), items)


def _time_small_study(directory: Path) -> Iterator[Comparison]:
    def time_commands(study: Path) -> dict[str, float]:
        steps = {
            "init": ("prereg", "init", study),
            "check": ("prereg", "check", study),
            "lock": ("prereg", "lock", study),
            "import": ("prereg", "import", study, study / "results.csv"),
            "verdict": ("prereg", "verdict", study),
            "audit": ("verify-ledger", study),
            "pack": ("prereg", "pack", study),
            "report": ("prereg", "report", study),
        }
        return {name: time_command(*arguments)[0] for name, arguments in steps.items()}

    def run_in_python(study: Path) -> None:
        prereg.init(study)
        prereg.check(study)
        prereg.lock(study)
        prereg.import_results(study, study / "results.csv")
        for step in (prereg.verdict, prereg.verify_ledger, prereg.pack, prereg.report):
            step(study)

    time_commands(directory / "warm")
    seconds = time_commands(study := directory / "commands")
    note = ", ".join(f"{name} {duration:.1f}" for name, duration in seconds.items())
    yield Comparison("`compare`, 240 rows, 8 commands", sum(seconds.values()), note=note)
    run_in_python(directory / "imports")
    yield Comparison(
        "the same in Python, warm", time_job(partial(run_in_python, directory / "python"))[0]
    )
    with mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(directory / "kernels")):
        yield Comparison("first verdict, compiling", time_command("prereg", "verdict", study)[0])
    power = time_command("prereg", "power", study, "--effect", 0.1, "--spread", 0.4)[0]
    yield Comparison("power, 1,000 simulations and two searches", power)


def _time_large_study(study: Path, items: int) -> Iterator[Comparison]:
    results, size = write_sweep_study(study, items), f"{items * CONDITIONS / 1e6:.1f}M rows"

    def build_row(job: str, timing: tuple[float, str, float], *peer: object) -> Comparison:
        return Comparison(f"{job}, {size}", timing[0], *peer, note=f"{timing[2]:.2f} GB")

    def time_fastest(*arguments: object) -> tuple[float, str, float]:
        return min(time_command(*arguments) for _ in range(3))

    time_command("prereg", "lock", study)
    time_command("prereg", "import", study, results)
    timing, plain = (
        time_fastest("prereg", "verdict", study, "--json"),
        time_fastest("python", PLAIN_VERDICT, study),
    )
    estimates = [cell["estimate"] for cell in json.loads(timing[1])["cells"]]
    np.testing.assert_allclose(sorted(estimates), sorted(json.loads(plain[1])["estimates"]))
    yield build_row("verdict", timing, "pandas + SciPy", plain[0], 2)
    yield build_row("audit", time_fastest("verify-ledger", study))
    yield build_row("pack", time_command("prereg", "pack", study))
    yield build_row("report", time_command("prereg", "report", study))
    shutil.rmtree(study)


def write_sweep_study(study: Path, items: int) -> Path:
    """Write a plan with `items` items to `study`, and return the path of its CSV results."""
    study.mkdir()
    ids = [f"item-{n}" for n in range(items)]
    csv.write_csv(pa.table({"item": ids, "cluster": np.arange(items) % 50}), study / "items.csv")
    run = {"task": "import", "items": {"path": "items.csv", "id": "item", "cluster": "cluster"}}
    test = {
        "name": "advantage",
        "measure": "effect",
        "for_each": {"block": FACTORS["block"], "dose": [-1, 1]},
        "where": {"arm": "pc1"},
        "minus": {"arm": FACTORS["arm"][1:]},
        "average_over": ["replica", "seed"],
        "fixed": ["replica", "seed"],  # the peer has no method for random factors
        "interval": "percentile",
    }
    plan = {
        "prereg": 1,
        "runs": {"sweep": run | {"factors": FACTORS, "measures": ["effect"]}},
        "families": {"controls": {"run": "sweep", "tests": [test]}},
        "gates": {
            "block": {"families": "controls", "for_each": "block", "require": ["ci_low > 0"]}
        },
    }
    (study / "prereg.yaml").write_text(json.dumps(plan))
    codes = np.indices([*map(len, FACTORS.values())]).reshape(len(FACTORS), -1)
    grid = pa.table(
        {k: pa.array(v).take(c) for (k, v), c in zip(FACTORS.items(), codes, strict=True)}
    )
    schema = grid.schema.append(pa.field("item", pa.string())).append(
        pa.field("effect", pa.float32())
    )
    rng = np.random.default_rng(items)
    with csv.CSVWriter(study / "results.csv", schema) as writer:
        for name in ids:
            effects = pa.array(rng.standard_normal(CONDITIONS, np.float32))
            rows = grid.append_column("item", pa.repeat(name, CONDITIONS))
            writer.write_table(rows.append_column("effect", effects))
    return study / "results.csv"
