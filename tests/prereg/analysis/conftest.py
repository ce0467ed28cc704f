import pandas as pd
import pytest

import prereg
from tests.support.studies import write_plan


@pytest.fixture
def compute_verdict(tmp_path):
    """Return a function that locks `tests`, imports `rows`, and returns the verdict."""

    def lock_and_import(rows, tests, *, factors=(), attributes=(), family=None, gates=None, **run):
        rows, study = pd.DataFrame(rows), tmp_path / f"study-{len(list(tmp_path.iterdir()))}"
        study.mkdir()
        item_columns = ["item", *(["topic"] if "topic" in rows else []), *attributes]
        rows[item_columns].drop_duplicates().to_csv(study / "items.csv", index=False)
        run = {
            "task": "import",
            "items": {"path": "items.csv", "id": "item"}
            | ({"cluster": "topic"} if "topic" in rows else {}),
            "factors": {name: rows[name].drop_duplicates().tolist() for name in factors},
            "measures": [name for name in rows if name not in (*item_columns, *factors)],
            **run,
        }
        tests = [{"name": f"test-{n}", **test} for n, test in enumerate(tests)]
        family = {"run": "eval", "resamples": 5000, "tests": tests, **(family or {})}
        plan = {"prereg": 1, "runs": {"eval": run}, "families": {"main": family}}
        gates = {name: {"families": "main", **gate} for name, gate in (gates or {}).items()}
        write_plan(study, plan | {"gates": gates})
        prereg.lock(study)
        rows.drop(columns=item_columns[1:]).to_csv(study / "results.csv", index=False)
        prereg.import_results(study, study / "results.csv", run="eval")
        return prereg.verdict(study)

    return lock_and_import
