"""Matrix products that replace those of linear modules while the engine reads.

The output head gives float32 logits whatever the model's dtype.

On a CPU, torch's default float32 kernel repacks a weight on every call, which is most of the cost
of a small batch. MKL and oneDNN both take a weight that was packed once. MKL has its fastest
kernels for Intel processors only, so oneDNN serves the others.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import Conv1D, PreTrainedModel

from harness.engine.profiles import get_profile
from harness.models import loading

type Product = Callable[[Tensor], Tensor]
type Kernel = Callable[[Tensor, Tensor | None], Product]

# Packing keeps a second copy of each weight, which a model with more parameters cannot afford.
MAX_PACKED_PARAMETERS = 2_000_000_000
TYPICAL_ROWS = 256


def build_packed_mkl(weight: Tensor, bias: Tensor | None) -> Product:
    """Return the product with `weight`, packed for MKL, plus `bias`."""
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)
    # A packed weight serves any row count, but torch uses it only for the count given here.
    return lambda x: torch.ops.mkl._mkl_linear(x, packed, weight, bias, x.shape[:-1].numel())


def build_packed_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    """Return the product with `weight`, packed for oneDNN, plus `bias`."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)
    return build_onednn(packed, bias)


def build_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    """Return oneDNN's product with `weight`, plus `bias`."""
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def build_default(weight: Tensor, bias: Tensor | None) -> Product:
    """Return torch's default product with `weight`, plus `bias`."""
    return lambda x: linear(x, weight, bias)


def select_float32_kernel(model: PreTrainedModel) -> Kernel:
    """Return the fastest kernel for float32 weights of `model` on its device."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return build_default
    if model.num_parameters() > MAX_PACKED_PARAMETERS:
        return build_onednn
    if torch.backends.mkl.is_available() and "Intel" in loading.get_device_name():
        return build_packed_mkl
    return build_packed_onednn


def build_linear_forwards(model: PreTrainedModel) -> dict[nn.Module, Product]:
    """Return a faster or more precise `forward` for each linear module that has one."""
    kernel = select_float32_kernel(model)
    head = model.get_output_embeddings() if loading.get_model_kind(model) == "causal" else None
    head_modules = set(head.modules()) if head else set()
    has_fast_kernel = model.dtype == torch.float32 and kernel is not build_default
    return {
        module: _Float32Linear(module, kernel)
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and "lora_" not in name
        and (has_fast_kernel or module in head_modules)
    }


@contextmanager
def replace_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give each module of `forwards` that function as its `forward`."""
    originals = [vars(module).get("forward") for module in forwards]
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in zip(forwards, originals, strict=True):
            del vars(module)["forward"]
            if original:
                vars(module)["forward"] = original


class _Float32Linear:
    """A linear module's `forward` in float32. It converts and packs the weight on first use."""

    def __init__(self, module: Any, kernel: Kernel) -> None:
        self.weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        self.bias = None if module.bias is None else module.bias.float()
        self.kernel = kernel
        is_16_bit = self.weight.dtype != torch.float32
        self.is_mixed = is_16_bit and get_profile(self.weight.device).mixed_matmul

    @cached_property
    def product(self) -> Product:
        return self.kernel(self.weight.float(), self.bias)

    def __call__(self, states: Tensor) -> Tensor:
        if states.requires_grad:  # The other kernels have no derivative.
            return linear(states.float(), self.weight.float(), self.bias)
        if not self.is_mixed:
            return self.product(states.float())
        rows = torch.mm(states.flatten(0, -2), self.weight.T, out_dtype=torch.float32)
        return (rows if self.bias is None else rows + self.bias).view(*states.shape[:-1], -1)
