"""The padded path: the model's own `forward`, on batches of similar length, with hooks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.engine.batches import ReadingBatch, RequestBatch
from harness.engine.captures import reshape_captured, resolve_captures
from harness.engine.edits import EditTerms, RowEdits
from harness.engine.layer_hooks import hook_layers
from harness.engine.logits import LogitSource, stack_watched, to_numpy
from harness.engine.padded_generation import generate_responses
from harness.engine.padding import pad_sequences, split_batches
from harness.spec.ragged import Ragged
from harness.spec.requests import TOKEN_COLUMNS, Decode, Ids, Reading, Request, Tokens


def read_batch(
    model: PreTrainedModel, batch: RequestBatch, decode: Decode, batch_tokens: int
) -> ReadingBatch:
    """Return the readings of `batch`, in passes of at most `batch_tokens` or of one sequence."""
    requests = list(batch)
    responses = generate_responses(model, requests, decode, batch_tokens)
    # A pass is a request that one forward pass answers: one continuation, or the arrays.
    score_passes, array_passes = {}, {}
    for request in requests:
        continuations = list(request.score)
        if (generation := request.generate) and generation.marker:
            tokens = responses[request].ids
            continuations.append(
                tokens[: generation.find_marker_slot(tokens, decode)] + generation.marker
            )
        unscored = Request(request.prompt, edit=request.edit, watch=request.watch)
        score_passes[request] = [replace(unscored, score=(tokens,)) for tokens in continuations]
        if request.capture or request.distribution:
            score = request.score if request.captures_continuation else ()
            array_passes[request] = replace(request, score=score, generate=None)
    passes = [*array_passes.values(), *(one for group in score_passes.values() for one in group)]
    results: dict[Request, Reading] = {}
    for group in split_batches(
        passes, lambda one: len(_get_input_ids(one)), _needs_gradient, batch_tokens
    ):
        with torch.set_grad_enabled(_needs_gradient(group[0])):
            results.update(zip(group, _run_passes(model, group), strict=True))

    readings = []
    for request in requests:
        sequences = [results[one].sequences[0] for one in score_passes[request]]
        if request.generate:
            if marker := request.generate.marker:
                sequences[-1] = Tokens(sequences[-1].table[-len(marker) :])
            sequences.insert(len(request.score), responses[request])
        arrays = results[array_passes[request]].arrays if request in array_passes else {}
        readings.append(Reading(tuple(sequences), arrays))
    return ReadingBatch.from_readings(readings)


def _get_input_ids(request: Request) -> Ids:
    continuation = request.score[0] if request.score else ()
    return request.prompt + (continuation if request.captures_continuation else continuation[:-1])


def _needs_gradient(request: Request) -> bool:
    return bool(request.gradient and request.capture)


def _run_passes(model: PreTrainedModel, passes: list[Request]) -> Iterator[Reading]:
    """Run one batch. Passes with the same input share a row."""
    keys = [(_get_input_ids(one), len(one.prompt), one.edit, one.gradient) for one in passes]
    passes_by_key = dict(zip(keys, passes, strict=True))
    rows_by_key = {key: row for row, key in enumerate(passes_by_key)}
    distinct, rows = list(passes_by_key.values()), np.array([rows_by_key[key] for key in keys])
    inputs = pad_sequences([_get_input_ids(one) for one in distinct], 0, "right", model.device)
    width = inputs["input_ids"].shape[1]
    terms = EditTerms(RequestBatch.from_requests(distinct), model.device)
    edits = RowEdits(terms, *np.divmod(np.arange(len(distinct) * width), width))
    # The output head gets each row from its last prompt token on, as indices of the flat batch.
    bounds = np.array([(len(one.prompt) - 1, len(_get_input_ids(one))) for one in distinct]).T
    head_indices = Ragged.from_ranges(*(bounds + np.arange(len(distinct)) * width))
    first_logits = head_indices.offsets[:-1]
    layers = sorted({layer for one in passes for layer in one.capture})

    def select_head_inputs(module: torch.nn.Module, args: tuple[Tensor]) -> Tensor:
        return args[0].flatten(0, 1)[None, head_indices.values]

    with (
        hook_layers(model, lambda column_count: edits, layers) as outputs,
        model.get_output_embeddings().register_forward_pre_hook(select_head_inputs),
    ):
        logits = model(**inputs, use_cache=False).logits[0].float()
    captured = {"states": outputs}
    if torch.is_grad_enabled():
        # Rows do not interact, so the gradient of their sum holds each row's own.
        a, b = np.array([one.gradient for one in distinct]).T
        contrast = (logits[first_logits, a] - logits[first_logits, b]).sum()
        gradients = torch.autograd.grad(contrast, list(outputs.values()))
        captured["gradient"] = dict(zip(outputs, gradients, strict=True))

    source = LogitSource(logits.detach().__getitem__, logits.shape[1], model.device)
    tokens = Ragged.from_lists(one.score[0] if one.score else () for one in passes)
    scored = Ragged.from_ranges(first_logits[rows], first_logits[rows] + tokens.lengths)
    watched = stack_watched(passes)[tokens.list_indices]
    tables = np.split(
        source.build_table(scored.values, tokens.values, watched), tokens.offsets[1:-1]
    )
    distribution_rows = first_logits[rows[[one.distribution for one in passes]]]
    distributions = iter(source.compute_distributions(distribution_rows))
    for one, row, table in zip(passes, rows.tolist(), tables, strict=True):
        indices = [row * width + position for position in resolve_captures(one)]
        arrays = {
            name: reshape_captured(
                one, to_numpy(torch.cat([tensors[layer][indices] for layer in one.capture]))
            )
            for name, tensors in (captured.items() if one.capture else ())
        }
        if one.distribution:
            arrays["distribution"] = next(distributions)
        yield Reading((Tokens(table[:, : len(TOKEN_COLUMNS) + len(one.watch)]),), arrays)
