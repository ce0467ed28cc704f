"""Decoding on the padded path: the model's own `generate`, with none of its settings."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer

from harness.engine.batches import RequestBatch
from harness.engine.edits import EditTerms, RowEdits
from harness.engine.generation import build_response
from harness.engine.layer_hooks import hook_layers
from harness.engine.logits import build_token_rows, stack_watched, summarize_logits, to_numpy
from harness.engine.padding import pad_sequences, split_batches
from harness.engine.sampling import Sampler
from harness.spec.requests import TOKEN_COLUMNS, Decode, Request, Tokens

# Decoding runs one token of each row at a time, so its batches hold this many times more tokens.
DECODING_FACTOR = 8


def generate_responses(
    model: PreTrainedModel, requests: Sequence[Request], decode: Decode, batch_tokens: int
) -> dict[Request, Tokens]:
    """Return the generated sequence of each of `requests` that has `generate`."""
    max_tokens = {request: request.generate.max_tokens for request in requests if request.generate}
    responses: dict[Request, Tokens] = {}
    # `generate` takes every setting that it is not given from the model's own config.
    original_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        for batch in split_batches(
            max_tokens,
            lambda request: len(request.prompt) + max_tokens[request],
            max_tokens.__getitem__,
            DECODING_FACTOR * batch_tokens,
        ):
            responses.update(zip(batch, _generate_batch(model, batch, decode), strict=True))
    finally:
        model.generation_config = original_config
    return responses


def _generate_batch(
    model: PreTrainedModel, batch: list[Request], decode: Decode
) -> Iterator[Tokens]:
    device, prompts = model.device, [request.prompt for request in batch]
    generations = [request.generate for request in batch if request.generate]
    terms = EditTerms(RequestBatch.from_requests(batch), device)
    sampler = Sampler(generations, prompts, device)
    rows = torch.arange(len(batch), device=device)
    watched = torch.as_tensor(stack_watched(batch), device=device)
    prompt_lengths = np.array([*map(len, prompts)])
    step_tables: list[Tensor] = []
    responses: list[list[int]] = [[] for _ in batch]
    is_finished = [False] * len(batch)

    @cache
    def get_edits(column_count: int) -> RowEdits:
        """Return the step's edits. Whatever a model caches, a layer outputs the last columns."""
        positions = prompt_lengths[:, None] + len(step_tables) + np.arange(-column_count, 0)
        request_indices = np.where(positions < 0, -1, np.arange(len(batch))[:, None])
        return RowEdits(terms, request_indices.ravel(), positions.ravel())

    def select_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
        summary = summarize_logits(logits)
        tokens = sampler.select_tokens(
            logits, summary, rows, torch.full_like(rows, len(step_tables))
        )
        lookups = torch.cat([tokens[:, None], watched], 1)
        step_tables.append(build_token_rows(logits, summary, rows, lookups))
        get_edits.cache_clear()
        for row, token in enumerate(tokens.tolist()):
            if not is_finished[row]:
                responses[row].append(token)
                is_finished[row] = (
                    generations[row].get_stop_reason(responses[row], decode) is not None
                )
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)

    def get_finished(input_ids: Tensor, logits: Tensor, **unused: Any) -> Tensor:
        return torch.tensor(is_finished, device=device)

    with hook_layers(model, get_edits):
        cast(Any, model).generate(
            **pad_sequences(prompts, 0, "left", device),
            max_new_tokens=generations[0].max_tokens,
            do_sample=False,
            **_build_cache_arguments(model),
            logits_processor=[select_tokens],
            stopping_criteria=[get_finished],
        )
    tables = to_numpy(torch.stack(step_tables, 1))
    for request, generation, table, tokens in zip(
        batch, generations, tables, responses, strict=True
    ):
        width = len(TOKEN_COLUMNS) + len(request.watch)
        yield build_response(generation, table[: len(tokens), :width], decode)


def _build_cache_arguments(model: PreTrainedModel) -> dict[str, DynamicCache]:
    """Return the arguments of `generate` that leave a sliding window to the model's own mask.

    The default cache drops keys beyond a config's `sliding_window`, also in an architecture whose
    forward pass ignores that setting, such as a Llama that was converted from a Mistral.
    """
    config = model.config.get_text_config()
    if not getattr(config, "sliding_window", None) or getattr(config, "layer_types", None):
        return {}
    layer_classes = set(map(type, DynamicCache(config=config).layers))
    return {"cache": DynamicCache()} if layer_classes == {DynamicSlidingWindowLayer} else {}
