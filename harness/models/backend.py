"""The interface between the runner and the code that executes a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from harness.spec.requests import Reading, Request
from harness.spec.sweeps import EditSweep, SweepTables


class AdapterLoader(Protocol):
    """The part of a backend that `ModelPool` needs."""

    def load_adapter(self, name: str, directory: Path, /) -> None:
        """Load the LoRA adapter in `directory`, for requests whose `adapter` is `name`."""


class InferenceBackend(AdapterLoader, Protocol):
    """Executes requests on one model. A result depends only on the arguments of its own call."""

    @property
    def model(self) -> Any:
        """Return the transformers model, on which the runner trains adapters."""

    @property
    def path(self) -> str:
        """Return the name of the execution path, which the record stores."""

    @property
    def reason(self) -> str | None:
        """Return why the fastest path cannot be used, if it cannot."""

    @property
    def batches_at_once(self) -> int:
        """Return how many locked batches one call should contain."""

    def read(self, requests: Sequence[Request], /) -> list[Reading]:
        """Return a reading for each of `requests`, in order."""

    def read_sweeps(self, sweeps: Sequence[EditSweep], /) -> list[SweepTables]:
        """Return the token tables of each of `sweeps`, in order. No sweep is empty."""
