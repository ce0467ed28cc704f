"""The models that a run names, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, Literal

type ModelKind = Literal["causal", "embedding", "classifier"]

MAIN = "model"


@dataclass(frozen=True)
class Checkpoint:
    """A directory whose files match the lock, with the locked settings of its model."""

    directory: Path
    kind: ModelKind
    dtype: str
    chat: bool
    today: date
    template_options: Mapping[str, Any] = field(default_factory=dict)
