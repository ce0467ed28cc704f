"""Write an imported study from arrays, for benchmarks that go through the whole plan."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

FULL_GATE = ["estimate > 0", "ci_low > 0", "p_adjusted < 0.05"]
PAIRED_TEST = {"where": {"model": 1}, "minus": {"model": 0}}


def write_study(
    directory: Path,
    factors: Sequence[str],
    measures: Mapping[str, np.ndarray],
    family: Mapping[str, object],
    gates: Mapping[str, Mapping[str, object]],
    cluster_size: int = 1,
    **item_keys: object,
) -> Path:
    """Write a plan, its items and its results in `directory`, and return the results file.

    Each array in `measures` has one axis for the items, then one for each of `factors`, whose
    levels are its indices. NaN is a missing value.
    """
    directory.mkdir(parents=True)
    shape = next(iter(measures.values())).shape
    items = np.arange(shape[0])
    csv.write_csv(
        pa.table({"item": items, "topic": items // cluster_size}), directory / "items.csv"
    )
    run = {
        "task": "import",
        "items": {"path": "items.csv", "id": "item", "cluster": "topic", **item_keys},
        "factors": {name: [*range(size)] for name, size in zip(factors, shape[1:], strict=True)},
        "measures": list(measures),
    }
    plan = {
        "prereg": 1,
        "runs": {"eval": run},
        "families": {"main": {"run": "eval", **family}},
        "gates": {name: {"families": "main", **gate} for name, gate in gates.items()},
    }
    (directory / "prereg.yaml").write_text(json.dumps(plan))
    rows = dict(zip(("item", *factors), np.indices(shape).reshape(len(shape), -1), strict=True))
    rows |= {name: pa.array(values.ravel(), from_pandas=True) for name, values in measures.items()}
    csv.write_csv(pa.table(rows), directory / "results.csv")
    return directory / "results.csv"
