"""The engine's entry in transformers' attention interface, and attention under a mask."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig

IMPLEMENTATION = "prereg_tree"
# Vector units and CUDA's fused kernel both need key counts in multiples of this.
KEY_BLOCK = 16
MAX_EXPLICIT_SCORES = 1 << 27


class AttentionCall(NamedTuple):
    """What a layer passes to attention. Its tensors are rows x heads x head width.

    `window` counts a token's own key, `softcap` bounds the scores with tanh, and `sinks` holds a
    score for each head that joins the softmax with no value.
    """

    layer: int
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None


type Attention = Callable[[AttentionCall], Tensor]

_active_attention: ContextVar[Attention] = ContextVar("active_attention")


@contextmanager
def activate_attention(attention: Attention) -> Iterator[None]:
    """Make `attention` the function that the layers call within `replace_attention`."""
    token = _active_attention.set(attention)
    try:
        yield
    finally:
        _active_attention.reset(token)


@contextmanager
def replace_attention(configs: Sequence[PreTrainedConfig]) -> Iterator[None]:
    """Make the modules that use `configs` attend through `activate_attention`."""
    AttentionInterface.register(IMPLEMENTATION, _call_active_attention)
    originals = [config._attn_implementation_internal for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = IMPLEMENTATION
        yield
    finally:
        for config, original in zip(configs, originals, strict=True):
            config._attn_implementation_internal = original


def _call_active_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    scale = scaling or query.shape[-1] ** -0.5
    call = AttentionCall(module.layer_idx, query, key, value, scale, sliding_window, softcap, s_aux)
    return _active_attention.get()(call)[None], None


def attend_masked(
    call: AttentionCall, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """Attend within each tile, and return tiles x queries x heads x head width.

    `query` has that shape too. `keys` and `values` are tiles x key heads x keys x head width, and
    `mask`, which is added to the scores, is tiles x queries x keys.
    """
    tile_count, query_count, head_count, _ = query.shape
    key_head_count = keys.shape[1]
    group_size = head_count // key_head_count
    # Heads that share a key head become further queries of it, so no key is repeated.
    query = query.unflatten(2, (key_head_count, group_size)).transpose(1, 2).flatten(2, 3)
    mask = mask[:, None, :, None].expand(-1, -1, -1, group_size, -1).flatten(2, 3)
    output: Tensor
    if call.softcap is None and call.sinks is None:
        output = scaled_dot_product_attention(query, keys, values, mask, scale=call.scale)
    else:
        step = max(MAX_EXPLICIT_SCORES // (key_head_count * mask[0].numel()), 1)
        parts = zip(*(tensor.split(step) for tensor in (query, keys, values, mask)), strict=True)
        output = torch.cat([_attend_explicitly(call, *part) for part in parts])
    output = output.unflatten(2, (query_count, group_size)).transpose(1, 2)
    return output.reshape(tile_count, query_count, head_count, -1)


def _attend_explicitly(
    call: AttentionCall, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    weights = compute_weights(call, query.float() @ keys.float().mT, mask)
    return weights.to(values.dtype) @ values


def compute_weights(call: AttentionCall, products: Tensor, mask: Tensor) -> Tensor:
    """Return the attention weights of query-key `products`, which are overwritten.

    `products` is tiles x key heads x (queries, then the heads of a group) x keys.
    """
    if call.softcap is None:
        scores = products.mul_(call.scale).add_(mask)
    else:
        scores = products.mul_(call.scale / call.softcap).tanh_().mul_(call.softcap).add_(mask)
    if call.sinks is None:
        return scores.softmax(3)
    sinks = call.sinks.float().view(1, scores.shape[1], -1, 1)
    sinks = sinks.repeat(len(scores), 1, scores.shape[2] // sinks.shape[2], 1)
    return torch.cat([scores, sinks], 3).softmax(3)[..., :-1]


def build_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `is_visible` and minus infinity elsewhere."""
    mask = torch.full_like(is_visible, -torch.inf, dtype=dtype)
    return mask.masked_fill_(is_visible, 0)
