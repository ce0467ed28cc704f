"""Validate a request, or a checkpoint with its adapters, without executing the model."""

from collections.abc import Mapping
from pathlib import Path

lazy import torch

from harness.errors import InputError
from harness.models.prompter import Prompter
from harness.spec.models import Checkpoint
from harness.spec.requests import Edit, Request
lazy from harness.models.adapters import has_base_weights, load_adapter
lazy from harness.models.loading import get_quantization, load_model, read_config


def validate_request(request: Request, prompter: Prompter) -> None:
    """Check `request` against the dimensions of the model of `prompter`.

    Raises:
        InputError: if it exceeds the context, has a token, layer or width that the model lacks, or
            has a continuation or a gradient for which there is nothing to read.
    """
    if not request.prompt:
        raise InputError("the prompt is empty, expected at least one token.")
    if prompter.max_length and request.max_length > prompter.max_length:
        raise InputError(
            f"prompt and answer take {request.max_length:,} tokens, and the model's context holds "
            f"{prompter.max_length:,}. Shorten the item: nothing is ever truncated."
        )
    if not all(request.score):
        raise InputError("a continuation in `score` is empty, expected at least one token.")
    if request.gradient and (len(request.gradient) != 2 or not request.capture):
        raise InputError(
            f"`gradient` needs two tokens and layers in `capture`, got {request.gradient} and "
            f"{request.capture}."
        )
    marker = request.generate.marker if request.generate else ()
    for ids in (request.prompt, *request.score, request.watch, request.gradient, marker):
        if ids and not 0 <= min(ids) <= max(ids) < prompter.vocabulary_size:
            raise InputError(
                f"the request has token ids from {min(ids)} to {max(ids)}, and the model's are "
                f"0 to {prompter.vocabulary_size - 1}. Check that the tokenizer fits the model."
            )
    if request.capture:
        prompter.select_layers(request.capture)
    for edit in request.edits:
        _validate_edit(edit, prompter)


def validate_checkpoint(checkpoint: Checkpoint, adapters: Mapping[str, Path]) -> None:
    """Load `checkpoint` and `adapters`, on the meta device where their values are not needed.

    Raises:
        InputError: if the model or an adapter would not load exactly.
    """
    config = read_config(checkpoint.directory, checkpoint.kind)
    needs_values = [has_base_weights(name, directory) for name, directory in adapters.items()]
    if get_quantization(config):
        # A quantizer may need a GPU, which the machine that locks a plan often lacks.
        return
    device = torch.device("cpu" if any(needs_values) else "meta")
    model = load_model(checkpoint.directory, checkpoint.kind, checkpoint.dtype, device=device)
    for name, directory in adapters.items():
        load_adapter(model, name, directory)


def _validate_edit(edit: Edit, prompter: Prompter) -> None:
    if not edit.layers:
        return
    prompter.select_layers(edit.layers)
    if edit.vectors.shape[-1] != prompter.width:
        raise InputError(
            f"an edit's `vectors` have the width {edit.vectors.shape[-1]}, expected the model's "
            f"{prompter.width}."
        )
