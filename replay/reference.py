"""Answer requests with whole forward passes of the model's own code.

Sequences of equal length are stacked into batches. Nothing is padded, and no prefix is shared.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.models import adapters
from harness.models.loading import get_model_kind
from harness.spec.requests import TOKEN_COLUMNS, Decode, Ids, Reading, Request, Tokens, Vectors
from replay.comparison import ReplayedTokens
from replay.decoding import generate_responses
from replay.interventions import hook_layers, list_positions
from replay.token_choice import compute_shortfall

BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}


@dataclass(eq=False)
class _ForwardPass:
    """The prompt of `request` followed by `suffix`, with what to read from its outputs.

    tables: the token table of each continuation, by its tokens, which end one past `suffix`
    """

    request: Request
    suffix: Ids
    tables: dict[Ids, Vectors] = field(default_factory=dict)
    response: Ids | None = None
    shortfall: float = 0.0
    arrays: dict[str, Vectors] | None = None

    @property
    def needs_gradient(self) -> bool:
        return self.arrays is not None and bool(self.request.gradient and self.request.capture)


class ReferenceBackend:
    """The plain counterpart of the engine. It computes in the dtype that `model` has."""

    def __init__(self, model: PreTrainedModel, decode: Decode) -> None:
        self.model = model
        self.decode = decode

    def load_adapter(self, name: str, directory: Path) -> None:
        adapters.load_adapter(self.model, name, directory)

    def read(self, request: Request, generated: Ids | None = None) -> Reading:
        """Answer `request`. With `generated`, those tokens are teacher-forced as its response."""
        return self.read_batch([request], [generated])[0]

    @torch.no_grad()
    def read_batch(
        self, requests: Sequence[Request], generated: Sequence[Ids | None] | None = None
    ) -> list[Reading]:
        """Answer each of `requests`, as `read` does with the same element of `generated`."""
        indices_by_adapter = defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_adapter[request.adapter].append(index)
        readings: dict[int, Reading] = {}
        for adapter, indices in indices_by_adapter.items():
            adapters.select_adapter(self.model, adapter)
            group = [requests[index] for index in indices]
            if get_model_kind(self.model) == "causal":
                responses = [generated[index] if generated else None for index in indices]
                readings.update(zip(indices, self._read_causal(group, responses), strict=True))
            else:
                readings.update(zip(indices, map(self._encode, group), strict=True))
        return [readings[index] for index in range(len(requests))]

    def _read_causal(self, requests: list[Request], forced: list[Ids | None]) -> Iterator[Reading]:
        pairs = list(zip(requests, forced, strict=True))
        unanswered = dict.fromkeys(r for r, ids in pairs if r.generate and ids is None)
        decoded = generate_responses(self.model, list(unanswered), self.decode)
        responses = [
            tuple(decoded.get(request, ()) if ids is None else ids) for request, ids in pairs
        ]
        plans = [self._plan_passes(*pair) for pair in zip(requests, responses, strict=True)]

        by_shape = defaultdict(list)
        for one in (one for passes in plans for one in passes.values()):
            by_shape[len(one.request.prompt) + len(one.suffix), one.needs_gradient].append(one)
        for (length, needs_gradient), passes in by_shape.items():
            batch_size = max(BATCH_TOKENS[self.model.device.type] // length, 1)
            for batch in batched(passes, batch_size, strict=False):
                with torch.set_grad_enabled(needs_gradient):
                    self._run_passes(batch)
        return map(self._assemble_reading, requests, responses, plans, strict=True)

    def _list_continuations(self, request: Request, response: Ids) -> list[Ids]:
        """Return the scored continuations, then `response`, then its prefix with the marker."""
        continuations = [tuple(tokens) for tokens in request.score]
        if generation := request.generate:
            continuations.append(response)
            if generation.marker:
                slot = generation.find_marker_slot(response, self.decode)
                continuations.append((*response[:slot], *generation.marker))
        return continuations

    def _plan_passes(self, request: Request, response: Ids) -> dict[Ids, _ForwardPass]:
        """Return the passes that answer `request`, by suffix."""
        passes: dict[Ids, _ForwardPass] = {}

        def get_pass(suffix: Ids) -> _ForwardPass:
            return passes.setdefault(suffix, _ForwardPass(request, suffix))

        for tokens in self._list_continuations(request, response):
            get_pass(tokens[:-1]).tables[tokens] = np.empty(0, dtype=np.float32)
        if request.generate:
            get_pass(response[:-1]).response = response
        if request.captures_continuation:
            get_pass(response if request.generate else tuple(request.score[0])).arrays = {}
        elif request.capture or request.distribution:
            get_pass(next(iter(passes), ())).arrays = {}
        return passes

    def _run_passes(self, batch: Sequence[_ForwardPass]) -> None:
        """Run `batch`, whose sequences have equal lengths, and store the results in its passes."""
        sequences = [(*one.request.prompt, *one.suffix) for one in batch]
        with hook_layers(self.model, [one.request for one in batch]) as outputs:
            input_ids = torch.tensor(sequences, device=self.model.device)
            # Given a count in place of indices, some models skip positions in their last layers.
            start = min(len(one.request.prompt) for one in batch) - 1
            kept = torch.arange(start, input_ids.shape[1], device=input_ids.device)
            output = self.model(input_ids=input_ids, use_cache=False, logits_to_keep=kept)
        # Each row's logits, from its last prompt token on.
        logits = [output.logits[i, -len(one.suffix) - 1 :].float() for i, one in enumerate(batch)]
        layer_arrays = {"states": outputs}
        if torch.is_grad_enabled():
            # Rows do not interact, so the gradient of the sum holds each row's own gradient.
            pairs = [
                row[0, list(one.request.gradient or ())]
                for row, one in zip(logits, batch, strict=True)
            ]
            gradients = torch.autograd.grad([a - b for a, b in pairs], list(outputs.values()))
            layer_arrays["gradient"] = dict(zip(outputs, gradients, strict=True))
        for index, (one, row_logits) in enumerate(zip(batch, logits, strict=True)):
            _read_logits(one, row_logits.detach())
            if one.arrays is not None and one.request.capture:
                for name, by_layer in layer_arrays.items():
                    one.arrays[name] = _select_captures(one.request, by_layer, index)

    def _assemble_reading(
        self, request: Request, response: Ids, passes: dict[Ids, _ForwardPass]
    ) -> Reading:
        continuations = self._list_continuations(request, response)
        sequences = [Tokens(passes[tokens[:-1]].tables[tokens]) for tokens in continuations]
        if generation := request.generate:
            sequences[len(request.score)] = ReplayedTokens(
                sequences[len(request.score)].table,
                generation.get_stop_reason(response, self.decode),
                self.decode(generation.strip_stop_token(response)),
                passes[response[:-1]].shortfall,
            )
            if generation.marker:
                sequences[-1] = Tokens(sequences[-1].table[-len(generation.marker) :])
        arrays = next((one.arrays for one in passes.values() if one.arrays is not None), {})
        return Reading(tuple(sequences), arrays)

    def _encode(self, request: Request) -> Reading:
        input_ids = torch.tensor([request.prompt], device=self.model.device)
        output = self.model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        if get_model_kind(self.model) == "classifier":
            return Reading(arrays={"classes": _to_numpy(output.logits[0].float().log_softmax(0))})
        mean = output.last_hidden_state[0].float().mean(0)
        return Reading(arrays={"embedding": _to_numpy(mean / mean.norm())})


def _read_logits(one: _ForwardPass, logits: Tensor) -> None:
    """Store in `one` what it reads from `logits`, which begin at the last prompt token."""
    request = one.request
    if one.tables:
        summary = [logits.argmax(1), *logits.topk(2).values.T, logits.logsumexp(1)]
        watched = logits[:, list(request.watch)].T
        for tokens in one.tables:
            if not tokens:
                one.tables[tokens] = np.empty((0, len(TOKEN_COLUMNS) + len(watched)), np.float32)
                continue
            ids = torch.tensor(tokens, device=logits.device)
            columns = [ids, logits.gather(1, ids[:, None])[:, 0], *summary, *watched]
            one.tables[tokens] = _to_numpy(torch.stack([c.float() for c in columns], dim=1))
    if one.response and (generation := request.generate):
        steps = enumerate(zip(one.response, _to_numpy(logits), strict=True))
        one.shortfall = max(
            compute_shortfall(token, row.astype(np.float64), generation, request.prompt, step)
            for step, (token, row) in steps
        )
    if one.arrays is not None and request.distribution:
        one.arrays["distribution"] = _to_numpy(logits[0].log_softmax(0))


def _select_captures(request: Request, by_layer: dict[int, Tensor], batch_index: int) -> Vectors:
    """Return the layers and positions that `request` captures, from one row of a batch."""
    layers = [by_layer[layer][batch_index] for layer in request.capture]
    positions = list_positions(request.capture_positions, len(request.prompt), len(layers[0]))
    captures = _to_numpy(torch.stack([states[list(positions)] for states in layers]))
    return captures[:, 0] if request.capture_positions == "last" else captures


def _to_numpy(tensor: Tensor) -> Vectors:
    return tensor.detach().float().cpu().numpy()
