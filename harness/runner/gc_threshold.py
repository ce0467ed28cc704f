"""Run the cyclic garbage collector less often. Rows allocate many objects and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Raise the collector's threshold until the block ends."""
    thresholds = gc.get_threshold()
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
