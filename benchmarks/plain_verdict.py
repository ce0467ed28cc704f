"""The 24 contrasts of a steering ledger, as a pandas and SciPy script that checks nothing."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

study = Path(sys.argv[1])
columns = ["item", "arm", "block", "dose", "effect"]
parts = sorted(study.glob("record/attempts/*/results/instances-*"))
rows = pd.read_parquet(
    parts, columns=columns, filters=[("dose", "in", [-1, 1])], read_dictionary=columns[:3]
)
means = rows.groupby(columns[:4], observed=True).effect.mean().unstack("arm")
gains = means.drop(columns="pc1").rsub(means.pc1, axis=0).unstack(["block", "dose"])
clusters = pd.read_csv(study / "items.csv", index_col="item").cluster
sums, sizes = (
    gains.groupby(clusters).sum().to_numpy().T,
    clusters.value_counts().sort_index().to_numpy(),
)

interval = stats.bootstrap(
    (np.arange(len(sizes)),),
    lambda picks, axis: sums[:, picks].sum(-1) / sizes[picks].sum(-1),
    n_resamples=10_000,
    batch=500,
    method="percentile",
).confidence_interval
p = stats.permutation_test(
    (sums,), np.sum, permutation_type="samples", n_resamples=10_000, batch=500, axis=1
).pvalue
order = np.argsort(p)
p[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)), 1)
print(json.dumps({"estimates": gains.mean().tolist(), "low": [*interval.low], "p": [*p]}))
