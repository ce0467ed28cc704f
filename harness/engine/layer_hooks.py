"""Forward hooks that edit and keep the outputs of decoder layers, for the padded path."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.engine.edits import RowEdits
from harness.models import loading


@contextmanager
def hook_layers(
    model: PreTrainedModel, get_edits: Callable[[int], RowEdits], kept_layers: Collection[int] = ()
) -> Iterator[dict[int, Tensor]]:
    """Edit each layer's output, and yield a mapping that receives those of `kept_layers`.

    `get_edits` takes an output's column count. Outputs are flattened to rows x width.
    """
    outputs: dict[int, Tensor] = {}

    def edit_output(layer: int, module: torch.nn.Module, args: Any, output: Any) -> Any:
        states = output[0] if isinstance(output, tuple | list) else output
        rows = states.flatten(0, 1).clone()
        get_edits(states.shape[1]).apply(layer, rows)
        if layer in kept_layers:
            outputs[layer] = rows.requires_grad_(torch.is_grad_enabled())
        states = rows.view(states.shape)
        return (states, *output[1:]) if isinstance(output, tuple | list) else states

    with ExitStack() as hooks:
        for layer, module in enumerate(loading.get_decoder_layers(model)):
            hooks.enter_context(module.register_forward_hook(partial(edit_output, layer)))
        yield outputs
