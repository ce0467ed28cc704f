"""Apply edits to the output of each decoder layer, as `Edit` defines them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.models.loading import get_decoder_layers
from harness.spec.requests import Edit, Positions, Request


def list_positions(positions: Positions, prompt_length: int, total_length: int) -> Sequence[int]:
    """Return `positions` as indices into a sequence of `total_length` that begins with a prompt."""
    if not isinstance(positions, str):
        return [index % prompt_length for index in positions]
    return {
        "last": [prompt_length - 1],
        "prompt": range(prompt_length),
        "generated": range(prompt_length, total_length),
        "all": range(total_length),
    }[positions]


@contextmanager
def hook_layers(
    model: PreTrainedModel, requests: Sequence[Request], offset: int = 0
) -> Iterator[dict[int, Tensor]]:
    """Edit batch row `i` as `requests[i]` says, and yield the captured outputs by layer.

    `offset` is the position of the first token of the forward pass.
    """
    captured_layers = {layer for request in requests for layer in request.capture}
    outputs: dict[int, Tensor] = {}

    def edit_output(layer: int, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        states = (output[0] if isinstance(output, tuple) else output).clone()
        for row, request in enumerate(requests):
            for edit in request.edits:
                if layer in edit.layers:
                    _apply_edit(states[row], edit, layer, len(request.prompt), offset)
        if layer in captured_layers:
            outputs[layer] = states.requires_grad_(torch.is_grad_enabled())
        return (states, *output[1:]) if isinstance(output, tuple) else states

    with ExitStack() as hooks:
        for layer, module in enumerate(get_decoder_layers(model)):
            hooks.enter_context(module.register_forward_hook(partial(edit_output, layer)))
        yield outputs


def _apply_edit(states: Tensor, edit: Edit, layer: int, prompt_length: int, offset: int) -> None:
    """Edit `states` (tokens x width) in place. Its first token is at position `offset`."""
    positions = torch.tensor(
        list_positions(edit.positions, prompt_length, offset + len(states)), dtype=torch.int64
    )
    vectors = torch.tensor(edit.vectors[edit.layers.index(layer)], dtype=torch.float32)
    is_present = (offset <= positions) & (positions < offset + len(states))
    vectors = vectors.expand(len(positions), -1)[is_present].to(states.device)
    indices = (positions[is_present] - offset).to(states.device)
    before = states[indices].float()
    match edit.operation:
        case "add":
            after = before + edit.scale * vectors
        case "project":
            units = torch.nn.functional.normalize(vectors.double(), dim=1, eps=1e-60).float()
            after = before - edit.scale * (before * units).sum(1, keepdim=True) * units
        case "replace":
            after = (1 - edit.scale) * before + edit.scale * vectors
    states[indices] = after.to(states.dtype)
