"""Probes that predict a label. Every step is fitted on a split's training items only."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.ensemble import GradientBoostingClassifier
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.preprocessing import StandardScaler

from harness.spec.items import Item
from harness.spec.requests import Vectors
from harness.task_api.context import Context
from harness.tasks.directions import fit_directions, normalize_vectors
from harness.tasks.splits import Mask, Split

type Fitted = dict[str, NDArray[Any]]


def fit_logistic_probe(
    features: Any, labels: Mask, split: Split
) -> tuple[NDArray[np.float64], Fitted]:
    """Return the log-odds of the tested items of `split`, and the fitted parameters.

    Dense `features` are standardised. Classes are weighted equally, because the folds' intercepts
    would otherwise bias a pooled AUC.
    """
    training, tested, fitted = features[split.training], features[split.tested], {}
    if is_dense := isinstance(features, np.ndarray):
        scaler = StandardScaler().fit(training := training.astype(np.float64))
        training, tested = scaler.transform(training), scaler.transform(tested.astype(np.float64))
        fitted = {"mean": scaler.mean_, "scale": scaler.scale_}
    # With this tolerance, a refit on another machine converges to the same weights.
    model = LogisticRegression(class_weight="balanced", tol=1e-9, max_iter=5000)
    model.fit(training, labels[split.training])
    if is_dense:
        fitted["weights"] = np.append(model.coef_[0], model.intercept_)
    return model.decision_function(tested), fitted


def fit_boosted_trees(
    features: Any, labels: Mask, split: Split
) -> tuple[NDArray[np.float64], Fitted]:
    """Return the boosted trees' scores for the tested items of `split`, and no parameters."""
    model = GradientBoostingClassifier(random_state=0)
    model.fit(features[split.training], labels[split.training])
    return model.decision_function(features[split.tested]), {}


@dataclass(frozen=True, eq=False)
class Shifts:
    """Features of paired-state `differences` (items x layers x width), fitted on `training`."""

    differences: Vectors
    training: Mask

    @cached_property
    def pc1(self) -> Vectors:
        return fit_directions(self.differences[self.training])["pc1"]

    @cached_property
    def lts(self) -> Vectors:
        return self.project_onto(self.pc1)

    @cached_property
    def l2(self) -> Vectors:
        return np.asarray(np.linalg.norm(self.differences, axis=2))

    def compute_supervised_lts(self, labels: Mask) -> Vectors:
        """Project onto the difference between the training means of the two classes in `labels`."""
        means = [self.differences[self.training & (labels == k)].mean(axis=0) for k in (1, 0)]
        return self.project_onto(normalize_vectors(means[0] - means[1]))

    def project_onto(self, directions: Vectors) -> Vectors:
        """Return the items x layers projections onto `directions`, one for each layer."""
        return np.asarray(np.einsum("ilw,lw->il", self.differences, directions))


def can_fit(labels: Mask, split: Split) -> bool:
    """Return whether `split` has both classes of `labels` in training, and an item to test."""
    return len(set(labels[split.training])) == 2 and bool(split.tested.any())


class Predictions:
    """Collects held-out scores and fitted parameters as the arrays of a stage."""

    def __init__(self, items: Sequence[Item], seeds: int) -> None:
        self.shape = seeds, len(items)
        self.arrays: Fitted = {"items": np.array([item.index for item in items], dtype=np.int64)}

    def add(self, name: str, split: Split, scores: NDArray[np.float64], fitted: Fitted) -> None:
        """Store the `scores` of the tested items of `split`, and the `fitted` parameters."""
        table = self.arrays.setdefault(f"scores/{name}", np.full(self.shape, np.nan))
        table[split.seed, split.tested] = scores
        self.store_fit(name, split, fitted)

    def store_fit(self, name: str, split: Split, fitted: Fitted) -> None:
        """Store the `fitted` parameters of the predictor `name` in `split`."""
        self.arrays |= {f"{split.name}/{name}/{key}": array for key, array in fitted.items()}


def get_predicted_score(
    context: Context, stage: str, name: str, seed: int, item: Item
) -> float | None:
    """Return the held-out score of `item`. It is None or NaN if training had only one class."""
    fitted = context.fitted(stage)
    if (scores := fitted.get(f"scores/{name}")) is None:
        return None
    return float(scores[seed, fitted["items"].searchsorted(item.index)])
