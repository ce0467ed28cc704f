"""The probes of the exposure task: each predictor's features, and its out-of-fold scores."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from harness.spec.items import Item
from harness.task_api.context import Context
from harness.tasks.probing.probes import (
    Predictions,
    Shifts,
    can_fit,
    fit_boosted_trees,
    fit_logistic_probe,
)
from harness.tasks.probing.text_features import TextFeatures
from harness.tasks.splits import Mask, Split, Splits
from ledgers.tables import Arrays

PAIRED = ("lts", "lts_trees", "l2", "output_kl", "output_text")
SHORTCUTS = ("word_tfidf", "character_tfidf", "joint_tfidf", "metadata", "embedding")


def fit_probes(settings: Mapping[str, Any], context: Context) -> Arrays:
    """Fit each predictor in `settings` on every split, and return the held-out scores and fits."""
    items, split_rule = context.items("likelihood"), Splits.from_settings(settings["fit"])
    labels = np.array([item.flag("label") for item in items])
    splits = list(filter(partial(can_fit, labels), split_rule.iter_splits(context, items)))
    features, predictions = _Features(context, items), Predictions(items, split_rule.seeds)
    pairs = list(product(range(len(settings["prompts"])), settings["versus"]))
    jobs = [(name, pairs[0]) for name in SHORTCUTS if name in settings["predictors"]]
    jobs += [(name, pair) for pair in pairs for name in PAIRED if name in settings["predictors"]]
    for (name, pair), split in product(jobs, splits):
        table = features.build_table(name, pair, split)
        if name == "lts":
            predictions.store_fit(
                format_score_name(name, pair, 0), split, {"pc1": features.shifts(pair, split).pc1}
            )
        for permutation in range(1 + settings["permutations"]):
            training_labels = _permute_labels(context, labels, split, permutation)
            probe = fit_boosted_trees if name == "lts_trees" else fit_logistic_probe
            predictions.add(
                format_score_name(name, pair, permutation),
                split,
                *probe(table, training_labels, split),
            )
    return predictions.arrays


class _Features:
    """Builds each predictor's features for one template, baseline and split."""

    def __init__(self, context: Context, items: Sequence[Item]) -> None:
        self.context, self.items = context, items
        self.shortcuts = TextFeatures([item.text("text") for item in items])
        self.shifts = cache(lambda pair, split: Shifts(self._differences(pair), split.training))
        self._differences = cache(self._compute_differences)

    def build_table(self, name: str, pair: tuple[int, str], split: Split) -> Any:
        tables: dict[str, Callable[[], Any]] = {
            "lts": lambda: self.shifts(pair, split).lts,
            "lts_trees": lambda: self.shifts(pair, split).lts,
            "l2": lambda: self.shifts(pair, split).l2,
            "output_kl": lambda: self._read_measures("kl", pair),
            "output_text": lambda: self._read_measures("text_distance", pair),
            "word_tfidf": lambda: self.shortcuts.compute_word_tfidf(split.training),
            "character_tfidf": lambda: self.shortcuts.compute_character_tfidf(split.training),
            "joint_tfidf": lambda: self.shortcuts.compute_joint_tfidf(split.training),
            "metadata": lambda: self.shortcuts.metadata,
            "embedding": lambda: self._read_arrays("embeddings", "embedding"),
        }
        return tables[name]()

    def _compute_differences(self, pair: tuple[int, str]) -> Any:
        states = partial(self._read_arrays, "states", "states", template=pair[0])
        return states(shown="context") - states(shown=pair[1])

    def _read_arrays(self, stage: str, name: str, **at: Any) -> Any:
        return np.array([self.context.readings(stage, i, **at)[0].arrays[name] for i in self.items])

    def _read_measures(self, name: str, pair: tuple[int, str]) -> Any:
        measure = partial(self.context.measure, name, template=pair[0], versus=pair[1])
        return np.array([[measure(item)] for item in self.items])


def format_score_name(predictor: str, pair: tuple[int, str], permutation: int) -> str:
    """Return the array name of `predictor` for a (template, baseline) `pair` and `permutation`."""
    prompts = f"{pair[0]}/{pair[1]}/" if predictor in PAIRED else ""
    return f"{predictor}/{prompts}{permutation}"


def _permute_labels(context: Context, labels: Mask, split: Split, permutation: int) -> Mask:
    """Return `labels` with those of the training items permuted, unless `permutation` is 0."""
    permuted, rng = labels.copy(), context.generator("labels", permutation, split.name)
    if permutation:
        permuted[split.training] = rng.permutation(labels[split.training])
    return permuted
