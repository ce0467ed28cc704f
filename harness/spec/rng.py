"""Derive every random choice of a run from the plan's seed and a name for the choice."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np

from harness.spec.layout import Level


def derive_key(*parts: Level) -> bytes:
    """Return the SHA-256 of `parts` as a JSON list."""
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).digest()


def create_generator(*parts: Level) -> np.random.RandomState:
    """Return a generator seeded by `parts`. NumPy keeps only RandomState's streams stable."""
    return np.random.RandomState(np.frombuffer(derive_key(*parts), dtype="<u4"))


def shuffle_names(names: Iterable[str], *parts: Level) -> list[str]:
    """Return the distinct `names`, ordered by a hash of each one and `parts`."""
    return sorted(set(names), key=lambda name: derive_key(*parts, name))


def assign_folds(clusters: list[str], count: int, *parts: Level) -> list[int]:
    """Return one of `count` folds for each of `clusters`. Equal names get the same fold."""
    folds = {name: index % count for index, name in enumerate(shuffle_names(clusters, *parts))}
    return [folds[name] for name in clusters]
