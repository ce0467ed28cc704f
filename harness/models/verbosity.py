"""Suppress the log messages and progress bars of transformers, and restore them afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

lazy import transformers


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Log only errors, and draw no progress bar, until the block ends."""
    verbosity = transformers.logging.get_verbosity()
    previous_hook = transformers.logging.set_tqdm_hook(_create_disabled_bar)
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(previous_hook)


def _create_disabled_bar(
    factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return factory(*args, **(kwargs | {"disable": True}))
