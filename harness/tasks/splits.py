"""Training and test splits: the items that a fit uses, and the items that it is applied to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.spec.items import Item
from harness.task_api.context import Context

type Mask = NDArray[np.bool_]

WHOLE = "all"


@dataclass(frozen=True, eq=False)
class Split:
    """One fit, which uses the `training` items and is applied to the `tested` items."""

    name: str
    seed: int
    training: Mask
    tested: Mask


@dataclass(frozen=True)
class Splits:
    """One split by the items' roles, or one for each of `folds` groups of clusters and each seed.

    A fold is tested with a fit on all other folds, or with `is_forward` on the earlier folds only.
    """

    folds: int | None
    seeds: int
    is_forward: bool = False

    @classmethod
    def from_settings(cls, fit: Mapping[str, Any]) -> Splits:
        """Return the splits that a run's `fit` key describes."""
        return cls(fit.get("folds", fit.get("forward")), fit.get("seeds", 1), "forward" in fit)

    def get_fold(self, context: Context, item: Item, seed: int) -> int:
        """Return the fold of `item` under `seed`, which is 0 for a single split."""
        return int(context.get_folds(self.folds, seed)[item.index]) if self.folds else 0

    def format_name(self, seed: int, fold: int) -> str:
        """Return the prefix of the stored arrays that were fitted for `seed` and `fold`."""
        return f"{seed}/{fold}" if self.folds else WHOLE

    def iter_splits(self, context: Context, items: Sequence[Item]) -> Iterator[Split]:
        """Yield each split, with masks over `items`."""
        indices = [item.index for item in items]
        can_fit, can_test = (np.isin(indices, context.design.roles[r]) for r in ("fit", "test"))
        if not self.folds:
            yield Split(WHOLE, 0, can_fit, can_test)
            return
        first_fold = 1 if self.is_forward else 0
        for seed, fold in product(range(self.seeds), range(first_fold, self.folds)):
            folds = context.get_folds(self.folds, seed)[indices]
            training = can_fit & (folds < fold if self.is_forward else folds != fold)
            yield Split(self.format_name(seed, fold), seed, training, can_test & (folds == fold))
