"""Garbage collector settings that shorten a command's start and exit."""

import atexit
import gc
import sys

from harness.runner.gc_threshold import ALLOCATIONS_BETWEEN_COLLECTIONS


def configure_gc() -> None:
    """Collect rarely, and not at exit: imports create many objects and no reference cycles."""
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton, which torch installs, prints every object that is still alive at exit.
    if "triton" not in sys.modules:
        gc.freeze()
