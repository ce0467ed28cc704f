"""Simulate a 16-bit dtype on a float32 model, to measure how large honest errors can be."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from harness.models.loading import DTYPES, get_decoder_layers

# A router that is near a tie selects another expert on few passes, and that moves the logits far
# more than rounding does. With errors this many times larger, a short simulation has such passes.
ROUTER_AMPLIFICATION = 3.0


def has_experts(config: PreTrainedConfig) -> bool:
    """Return whether `config` describes a mixture-of-experts model."""
    text_config = config.get_text_config()
    return any(getattr(text_config, key, 0) for key in ("num_experts_per_tok", "top_k_experts"))


class _AttentionRounding(TorchFunctionMode):
    """Rounds queries and keys twice, as the products and the sum of a rotary embedding do."""

    def __init__(self, round_values: Callable[[Any], Any]) -> None:
        self.round_values = round_values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Eager attention calls `torch.matmul`, where its other operands are rounded as well.
        if func in (scaled_dot_product_attention, torch.matmul):
            args = (*self.round_values(self.round_values(tuple(args[:2]))), *args[2:])
        return func(*args, **kwargs or {})


@contextmanager
def simulate_rounding(
    model: PreTrainedModel, dtype: str, rounds_everything: bool
) -> Iterator[None]:
    """Round the activations of `model` to the precision of `dtype`, differently on each pass.

    The residual stream and the logits keep their precision, unless `rounds_everything` is true.
    """
    generator = torch.Generator(model.device)
    generator.seed()
    amplification = ROUTER_AMPLIFICATION if has_experts(model.config) else 1.0

    def round_values(values: Any) -> Any:
        if type(values) is tuple:
            return tuple(map(round_values, values))
        if not (isinstance(values, Tensor) and values.is_floating_point()):
            return values
        # A random scale moves each value relative to the dtype's grid.
        scales = torch.empty_like(values).uniform_(0.5, 1, generator=generator)
        rounded_values = (values * scales).to(DTYPES[dtype]).to(values.dtype) / scales
        return values + amplification * (rounded_values - values).nan_to_num(0, 0, 0).detach()

    leaves = [module for module in model.modules() if not any(module.children())]
    if rounds_everything:
        rounded = [*leaves, *get_decoder_layers(model)]
    else:
        rounded = [module for module in leaves if module is not model.get_output_embeddings()]
    with ExitStack() as hooks:
        for module in rounded:
            hooks.enter_context(module.register_forward_hook(lambda _, __, out: round_values(out)))
            hooks.enter_context(
                module.register_forward_pre_hook(lambda _, args: round_values(args))
            )
        hooks.enter_context(_AttentionRounding(round_values))
        yield
