"""Send each distinct request to the path that reads it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from harness.engine import encoders
from harness.engine.batches import ReadingBatch, RequestBatch
from harness.engine.captures import read_with_generated_captures
from harness.engine.failures import translate_memory_errors, validate_edits, validate_readings
from harness.engine.kernels import build_linear_forwards, replace_forwards
from harness.engine.path_selection import ExecutionPaths, ReadBatch, select_paths
from harness.engine.profiles import get_profile
from harness.models import adapters, loading
from harness.spec.requests import Decode, Reading, Request
from harness.spec.sweeps import EditSweep, SweepTables

# Attention is padded to the longest context, so longer requests are grouped by powers of two.
SHORT_CONTEXT = 512


class _Route(NamedTuple):
    """What the requests that are read together have in common."""

    read_batch: ReadBatch
    adapter: str | None
    generates: bool = False
    captures_response: bool = False
    length_class: int = 0


class Engine:
    """Reads requests from `model`. Readings depend on the requests given, never on earlier calls.

    `path` names the path that passed the self-check, and `reason` says why it is "plain".

    Raises:
        InputError: if `model` fails the self-check on every path.
    """

    def __init__(self, model: PreTrainedModel, decode: Decode) -> None:
        self.model = model
        self.decode = decode
        self.batches_at_once = get_profile(model.device).batches_at_once
        self._linear_forwards = build_linear_forwards(model)
        if loading.get_model_kind(model) == "causal":
            with self._prepare_model(max_length=16):
                self.paths = select_paths(model, decode)
        else:
            read_batch = partial(encoders.read_batch, model)
            reason = "only a causal model can share a prefix"
            self.paths = ExecutionPaths(None, read_batch, read_batch, reason, 0, 0)

    @property
    def path(self) -> Literal["shared-prefix", "plain"]:
        return "shared-prefix" if self.paths.read_tree else "plain"

    @property
    def reason(self) -> str | None:
        return self.paths.reason

    def load_adapter(self, name: str, directory: Path) -> None:
        """Load the adapter in `directory`, for requests whose `adapter` is `name`."""
        adapters.load_adapter(self.model, name, directory)

    def read(self, requests: Sequence[Request]) -> list[Reading]:
        """Return a reading for each of `requests`, as `read_batch` does."""
        return list(self.read_batch(RequestBatch.from_requests(requests)))

    def read_sweeps(self, sweeps: Sequence[EditSweep]) -> list[SweepTables]:
        """Return the token tables of each of `sweeps`, as `read_batch` does."""
        if not sweeps:
            return []
        return list(self.read_batch(RequestBatch.from_sweeps(sweeps)).split_sweeps(sweeps))

    def read_batch(self, batch: RequestBatch) -> ReadingBatch:
        """Return the readings of `batch`, in order. Equal requests are read once.

        Raises:
            InputError: if an edit does not fit the model, the device runs out of memory, or a
                result is NaN or infinite.
        """
        if not len(batch):
            return ReadingBatch.from_readings([])
        batch, inverse = batch.deduplicate()
        validate_edits(batch, self.model)
        routes: dict[_Route, int] = {}
        template_routes = [
            routes.setdefault(self._select_route(t), len(routes)) for t in batch.templates
        ]
        route_indices = np.array(template_routes)[batch.template_indices]
        parts = []
        with self._prepare_model(max(template.max_length for template in batch.templates)):
            for index, route in enumerate(routes):
                adapters.select_adapter(self.model, route.adapter)
                group = batch.select_requests(np.flatnonzero(route_indices == index))
                if route.captures_response:
                    parts.append(read_with_generated_captures(route.read_batch, group))
                else:
                    parts.append(route.read_batch(group))
                validate_readings(parts[-1], self.model)
        ranks = np.argsort(np.argsort(route_indices, kind="stable"))
        return ReadingBatch.concatenate(parts).select_readings(ranks[inverse])

    def _select_route(self, request: Request) -> _Route:
        paths, length, generates = self.paths, request.max_length, request.generate is not None
        captures_response = generates and request.captures_continuation
        if paths.read_tree and length <= paths.max_tree_length and not request.gradient:
            length_class = (length // SHORT_CONTEXT).bit_length()
            return _Route(
                paths.read_tree, request.adapter, generates, captures_response, length_class
            )
        read_batch = paths.read_padded if length <= paths.max_padded_length else paths.read_unpadded
        return _Route(read_batch, request.adapter, captures_response=captures_response)

    @contextmanager
    def _prepare_model(self, max_length: int) -> Iterator[None]:
        with (
            torch.no_grad(),
            replace_forwards(self._linear_forwards),
            translate_memory_errors(self.model, max_length),
        ):
            try:
                yield
            finally:
                adapters.select_adapter(self.model, None)
