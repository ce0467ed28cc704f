"""`import` of a large CSV, against pandas copying the same file to Parquet with no checks."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import prereg
from benchmarks.commands_speed import CONDITIONS, FACTORS, write_sweep_study
from benchmarks.timing import Comparison, time_command, time_job

PANDAS_SCRIPT = """import sys, pandas
pandas.read_csv(sys.argv[1], engine="pyarrow").to_parquet(sys.argv[2])"""
REPEAT_COUNT = 3
TARGET_RATIO = 2


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    """Yield the comparisons for 4.8 million rows and, unless `quick`, for ten times as many."""
    for item_count, repeat_count in [(198, REPEAT_COUNT)] + ([] if quick else [(1980, 1)]):
        with tempfile.TemporaryDirectory() as directory:
            yield from _compare_imports(Path(directory), item_count, repeat_count)


def _compare_imports(directory: Path, item_count: int, repeat_count: int) -> Iterator[Comparison]:
    locked, study, output = (directory / name for name in ("locked", "study", "pandas.parquet"))
    results = write_sweep_study(locked, item_count).rename(directory / "results.csv")
    prereg.lock(locked)

    def reset_study() -> Path:
        shutil.rmtree(study, ignore_errors=True)
        return shutil.copytree(locked, study)

    def copy_with_pandas() -> None:
        pd.read_csv(results, engine="pyarrow").to_parquet(output)

    job = f"import from CSV, {item_count * CONDITIONS / 1e6:.1f}M rows"
    repeats = range(repeat_count)
    seconds, _, gigabytes = min(
        time_command("prereg", "import", reset_study(), results) for _ in repeats
    )
    peer_seconds, _, peer_gigabytes = min(
        time_command("python", "-c", PANDAS_SCRIPT, results, output) for _ in repeats
    )
    note = f"{gigabytes:.2f} GB; pandas {peer_gigabytes:.2f} GB"
    yield Comparison(job, seconds, "pandas", peer_seconds, TARGET_RATIO, note)
    if repeat_count > 1:
        _check_rows_equal(study, output)
        seconds = min(
            time_job(partial(prereg.import_results, reset_study(), results))[0] for _ in repeats
        )
        peer_seconds = time_job(copy_with_pandas, repeat_count)[0]
        yield Comparison(f"{job}, without start-up", seconds, "pandas", peer_seconds, TARGET_RATIO)


def _check_rows_equal(study: Path, output: Path) -> None:
    actual, expected = prereg.rows(study), pd.read_parquet(output)
    for column in ("item", *FACTORS, "effect"):
        np.testing.assert_array_equal(actual[column].to_numpy(), expected[column].to_numpy())
