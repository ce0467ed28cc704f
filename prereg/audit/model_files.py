"""Find a record's models and adapters by the hashes in its lock."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.models.backend import AdapterLoader
from harness.models.checkpoint_files import list_output_files
from harness.models.pool import ModelPool
from harness.spec.requests import Decode
from ledgers.canonical_json import compute_digest
from prereg.audit.task_loader import NotCheckedError
from prereg.plan.document import read_document
from prereg.plan.weights import (
    create_checkpoint,
    download,
    find_local_directory,
    hash_model_files,
    matches_hashes,
    require_harness,
)
from prereg.study.locks import Run, Weights


class ModelFinder:
    """Searches `directories`, and then the hub. It hashes each candidate once."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        self._found: dict[str, Path] = {}

    def create_pool[B: AdapterLoader](
        self, run: Run, create_backend: Callable[[Any, Decode], B]
    ) -> ModelPool[B]:
        """Return the models of `run`, each of which loads on first use.

        Raises:
            NotCheckedError: if no directory has the locked files of a model or adapter.
            InputError: if the harness is not installed, or a download fails.
        """
        require_harness()
        checkpoints = {
            name: create_checkpoint(model, self._find_directory(model.weights))
            for name, model in run.models.items()
        }
        adapters = {name: self._find_directory(weights) for name, weights in run.adapters.items()}
        return ModelPool(checkpoints, adapters, create_backend)

    def _find_directory(self, weights: Weights) -> Path:
        if (key := compute_digest(weights)) not in self._found:
            matches = (d for d in self._iter_candidates(weights) if _has_locked_files(weights, d))
            if (directory := next(matches, None)) is None:
                raise NotCheckedError(
                    f'No directory contains "{weights.name}" with the hashes in the lock. '
                    "Pass one with --model."
                )
            self._found[key] = directory
        return self._found[key]

    def _iter_candidates(self, weights: Weights) -> Iterator[Path]:
        for directory in self._directories:
            yield from dict.fromkeys((directory, directory / (weights.subfolder or "")))
        if weights.hub:
            yield download(weights) / (weights.subfolder or "")


def _has_locked_files(weights: Weights, directory: Path) -> bool:
    try:
        names = list_output_files(directory)
    except InputError:
        return False
    # Comparing the names first avoids hashing the weights of another model.
    has_names = matches_hashes(weights, {name: weights.files.get(name, "") for name in names})
    return has_names and matches_hashes(weights, hash_model_files(directory))


def find_model_directories(study: Path) -> list[Path]:
    """Return the local directories that the plan in `study` names. Only their hashes count."""

    def iter_names(value: object) -> Iterator[str]:
        if isinstance(value, dict):
            yield from (v for key, v in value.items() if key == "name" and isinstance(v, str))
            yield from (name for inner in value.values() for name in iter_names(inner))

    with suppress(InputError):
        names = dict.fromkeys(iter_names(read_document(study).values))
        return [directory for name in names if (directory := find_local_directory(study, name))]
    return []
