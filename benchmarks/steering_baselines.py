"""The cost of a steering sweep without the engine.

Both baselines take the engine's requests, and return the log-probability of each request's
answers, so that results can be checked equal.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from harness.models.loading import get_decoder_layers
from harness.spec.requests import Ids, Request


def score_with_nnsight(
    model: Any, requests: Sequence[Request], batch_size: int
) -> list[list[float]]:
    """Score one prompt's one-token answers, with a trace for each `batch_size` edits."""
    prompt, answers = requests[0].prompt, [answer[0] for answer in requests[0].score]
    scores = []
    for start in range(0, len(requests), batch_size):
        batch = requests[start : start + batch_size]
        shifts = sorted(_stack_shifts(batch, model.device).items())
        with torch.no_grad(), model.trace(torch.tensor([prompt] * len(batch)), logits_to_keep=1):
            for layer, shift in shifts:
                model.model.layers[layer].output[:, -1] += shift
            log_probs = model.output.logits[:, -1].log_softmax(1)[:, answers].save()
        scores += log_probs.tolist()
    return scores


@torch.inference_mode()
def score_with_kv_cache(
    model: PreTrainedModel, requests: Sequence[Request], batch_size: int
) -> list[list[float]]:
    """Prefill each prompt once, then run its last token and answers for `batch_size` edits."""
    sweeps = defaultdict(list)
    for request in requests:
        sweeps[request.prompt, request.score].append(request)
    scores: dict[Request, list[float]] = {}
    for (prompt, answers), sweep in sweeps.items():
        ids = torch.tensor([prompt[:-1]], device=model.device)
        prefill = DynamicCache()
        model.base_model(input_ids=ids, cache=prefill, use_cache=True)
        for start in range(0, len(sweep), batch_size):
            batch = sweep[start : start + batch_size]
            with add_shifts(model, batch, column=0):
                columns = [
                    _score_answer(model, prompt[-1:], answer, prefill, len(batch))
                    for answer in answers
                ]
            scores.update(zip(batch, torch.stack(columns, dim=1).tolist(), strict=True))
    return [scores[request] for request in requests]


def _score_answer(
    model: PreTrainedModel, context: Ids, answer: Ids, prefill: DynamicCache, row_count: int
) -> Tensor:
    ids = torch.tensor(context + answer[:-1], device=model.device).expand(row_count, -1)
    cache = _expand_cache(prefill, row_count)
    logits = model(input_ids=ids, logits_to_keep=len(answer), cache=cache, use_cache=True).logits
    log_probs: Tensor = logits.float().log_softmax(2)[:, range(len(answer)), answer]
    return log_probs.sum(1)


def _expand_cache(prefill: DynamicCache, row_count: int) -> DynamicCache:
    """Return a cache of views, so that keys are copied only when the model appends to them."""
    cache = DynamicCache()
    for index, layer in enumerate(cast(Any, prefill).layers):
        keys, values = (x.expand(row_count, -1, -1, -1) for x in (layer.keys, layer.values))
        cache.update(keys[:, :, :0], values[:, :, :0], index)
        view: Any = cache.layers[index]
        view.keys, view.values = keys, values
    return cache


def _stack_shifts(batch: Sequence[Request], device: torch.device) -> dict[int, Tensor]:
    """Return, for each edited layer, the vector to add to each row of `batch`."""
    shifts: dict[int, np.ndarray] = {}
    for row, request in enumerate(batch):
        for edit in request.edits:
            for layer, vector in zip(edit.layers, edit.vectors, strict=True):
                if layer not in shifts:
                    shifts[layer] = np.zeros((len(batch), len(vector)), np.float32)
                shifts[layer][row] = edit.scale * vector
    return {layer: torch.as_tensor(shift, device=device) for layer, shift in shifts.items()}


@contextmanager
def add_shifts(model: PreTrainedModel, batch: Sequence[Request], column: int) -> Iterator[None]:
    """Add the edit of each request of `batch` to its row of hidden states, at `column`."""

    def add_shift(shift: Tensor, module: torch.nn.Module, args: object, output: Tensor) -> None:
        output[:, column] += shift

    layers = get_decoder_layers(model)
    with ExitStack() as hooks:
        for layer, shift in _stack_shifts(batch, model.device).items():
            hooks.enter_context(layers[layer].register_forward_hook(partial(add_shift, shift)))
        yield
