import numpy as np
import pytest

from stats.catalog import evaluate
from stats.sample import Options, Sample


def _build_sample(values, clusters=None, weights=None, binary=False, **columns):
    """Return a sample from `values` of items, terms x items, or terms x levels x items."""
    values = np.asarray(values, float)
    values = np.atleast_2d(values)[:, None] if values.ndim < 3 else values
    clusters = np.arange(values.shape[-1]) if clusters is None else clusters
    shaped = {}
    for key, column in columns.items():
        column = np.asarray(column, float)
        if key in ("predictors", "baseline"):
            shaped[key] = np.array([np.broadcast_to(row, values.shape) for row in column])
        else:
            shaped[key] = np.broadcast_to(column, values.shape)
    weights = weights or (1.0, -1.0)[: len(values)]
    return Sample(values, np.atleast_2d(clusters).astype(np.int64), weights, shaped, binary)


@pytest.fixture
def build_sample():
    return _build_sample


@pytest.fixture
def evaluate_sample():
    return lambda statistic, sample, **options: evaluate(statistic, [sample], Options(**options))[0]


@pytest.fixture(params=range(4))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def draw_resampled_items():
    """Return the item indices of each resample that the package draws, for a reference to use."""
    from stats.resampling.clusters import ClusterDesign

    def draw_items(sample, resamples, strata=None):
        design = ClusterDesign(sample.clusters)
        counts = design.bootstrap(lambda tile: tile.T, Options(resamples=resamples), strata).T
        return [np.repeat(np.arange(len(design.unit)), row[design.unit]) for row in counts]

    return draw_items
