"""Print the power of the default gate on normal data, to compare two releases.

Run this file with each release's Python. It uses only the plan keys and functions of release 0.1,
and draws the same studies in each.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import prereg

SEED_COUNT, STUDIES_PER_SEED = 4, 250
UNPAIRED = {"where": {"group": 1}, "minus": {"group": 0}}
# Each design's keys of the test, number of levels, and effect in standard errors.
DESIGNS = {"one cell": ({}, 1, 2.8), "unpaired": (UNPAIRED, 1, 2.8), "20 levels": ({}, 20, 4.0)}


def write_study(directory: Path, design: str, cluster_count: int, seed: int) -> None:
    """Write the plan, items and results of `design`, in which level 0 has the effect."""
    keys, level_count, effect = DESIGNS[design]
    factors = {"study": list(range(STUDIES_PER_SEED)), "level": list(range(level_count))}
    items = pd.DataFrame({"item": range(cluster_count), "group": np.arange(cluster_count) % 2})
    items.to_csv(directory / "items.csv", index=False)
    grid = pd.MultiIndex.from_product([items.item, *factors.values()], names=["item", *factors])
    rows = grid.to_frame()
    shift = effect / cluster_count**0.5 * (2 * (rows.item % 2) if keys else rows.level == 0)
    rows["score"] = np.random.default_rng(seed).normal(size=len(rows)) + shift
    rows.to_csv(directory / "results.csv", index=False)
    run = {"task": "import", "items": {"path": "items.csv", "id": "item"}, "factors": factors}
    test = {"name": "effect", "measure": "score", "for_each": list(factors), **keys}
    require = ["estimate > 0", "ci_low > 0", "p_adjusted < 0.05"]
    plan = {
        "prereg": 1,
        "seed": seed,
        "runs": {"eval": run | {"measures": ["score"]}},
        "families": {"main": {"run": "eval", "correct_within": ["study"], "tests": [test]}},
        "gates": {"gain": {"families": "main", "for_each": list(factors), "require": require}},
    }
    (directory / "prereg.yaml").write_text(json.dumps(plan))


def measure_power(design: str, cluster_count: int) -> float:
    """Return the share of studies of `design` in which the level with the effect passes."""
    passes = []
    for seed in range(SEED_COUNT):
        with TemporaryDirectory() as name:
            directory = Path(name)
            write_study(directory, design, cluster_count, seed)
            prereg.lock(directory)
            prereg.import_results(directory, directory / "results.csv", run="eval")
            gates = prereg.verdict(directory).gates
        passes += [gate.verdict == "pass" for gate in gates if gate.at["level"] == 0]
    return float(np.mean(passes))


if __name__ == "__main__":
    for design in DESIGNS:
        powers = (f"{count}: {100 * measure_power(design, count):.1f}" for count in (50, 20))
        print(design, *powers, sep="; ", flush=True)
