"""The models of one run, each loaded once and only when it is needed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.errors import InputError
from harness.models.backend import AdapterLoader
from harness.models.prompter import Prompter
from harness.spec.models import MAIN, Checkpoint
from harness.spec.requests import Decode, Request
lazy from harness.models.loading import load_model


class PrompterPool:
    """The tokenizers of `checkpoints`. `is_legacy` selects the prompts of tasks version 1."""

    def __init__(self, checkpoints: Mapping[str, Checkpoint], is_legacy: bool = False) -> None:
        self.checkpoints, self.is_legacy = checkpoints, is_legacy
        self._prompters: dict[str, Prompter] = {}

    def prompter(self, name: str) -> Prompter:
        """Return the prompter of the model `name`.

        Raises:
            InputError: if the run has no such model, or its tokenizer does not load.
        """
        if name not in self._prompters:
            checkpoint = self._get_checkpoint(name)
            self._prompters[name] = Prompter(
                checkpoint.directory,
                checkpoint.chat,
                checkpoint.today,
                checkpoint.template_options,
                self.is_legacy,
            )
        return self._prompters[name]

    def _get_checkpoint(self, name: str) -> Checkpoint:
        if name not in self.checkpoints:
            raise InputError(f'The task needs a model named "{name}". Add it under `models`.')
        return self.checkpoints[name]


class ModelPool[Backend: AdapterLoader](PrompterPool):
    """The backends of `checkpoints`. `adapters` are directories, and belong to the main model."""

    def __init__(
        self,
        checkpoints: Mapping[str, Checkpoint],
        adapters: Mapping[str, Path],
        create_backend: Callable[[Any, Decode], Backend],
        is_legacy: bool = False,
    ) -> None:
        super().__init__(checkpoints, is_legacy)
        self.adapters, self._create_backend = adapters, create_backend
        self._backends: dict[str, Backend] = {}
        self._loaded_adapters = set(adapters)

    def get_backend(self, name: str) -> Backend:
        """Return the backend of the model `name`, with the plan's adapters loaded.

        Raises:
            InputError: if the run has no such model, or it or an adapter does not load.
        """
        if name not in self._backends:
            checkpoint = self._get_checkpoint(name)
            model = load_model(
                checkpoint.directory,
                checkpoint.kind,
                checkpoint.dtype,
                allow_unused_weights=self.is_legacy,
            )
            backend = self._create_backend(model, self.prompter(name).decode)
            if name == MAIN:
                for adapter, directory in self.adapters.items():
                    backend.load_adapter(adapter, directory)
            self._backends[name] = backend
        return self._backends[name]

    def get_backend_for(
        self, request: Request, read_adapter: Callable[[str], Mapping[str, bytes]]
    ) -> Backend:
        """Return the backend of `request`. `read_adapter` returns a trained adapter's files."""
        backend = self.get_backend(request.model)
        if request.adapter and request.adapter not in self._loaded_adapters:
            with TemporaryDirectory() as directory:
                for name, content in read_adapter(request.adapter).items():
                    Path(directory, name).write_bytes(content)
                backend.load_adapter(request.adapter, Path(directory))
            self._loaded_adapters.add(request.adapter)
        return backend
