"""The fast inference backend: it reads many requests together, and does shared work once."""

from harness.engine.dispatch import Engine

__all__ = ["Engine"]
