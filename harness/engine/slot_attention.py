"""Attention for a decoding step: one token in each slot, over a cache of fixed shape.

A slot holds its sequence's keys and values contiguously. Prompt nodes that many sequences share,
such as a system prompt, are stored once for all slots instead.
"""

import numpy as np
import torch
from torch import Tensor

from harness.engine.attention import (
    KEY_BLOCK,
    AttentionCall,
    attend_masked,
    build_mask,
    compute_weights,
)
from harness.engine.forward import TreeExecutor
from harness.engine.profiles import get_profile
from harness.spec.ragged import IntArray, Ragged

# A node is stored once if at least this share of the sequences, and this many, descend from it.
MIN_SHARING_FRACTION = 1 / 8
MIN_SHARING_COUNT = 4


class SlotAttention:
    """The keys and values of sequences whose `prompt_nodes` have been run by `executor`.

    A sequence's first `shared_lengths` tokens are shared nodes. Its later tokens, at most
    `capacity` of them, are in the columns of its slot.
    """

    def __init__(self, executor: TreeExecutor, prompt_nodes: Ragged, new_tokens: IntArray) -> None:
        self._device, self._node_buffers = executor.staged.device, executor.cache.buffers
        nodes, sequences = prompt_nodes.values, prompt_nodes.list_indices
        sequence_count = len(new_tokens)
        min_count = max(MIN_SHARING_FRACTION * sequence_count, MIN_SHARING_COUNT)
        is_shared = np.bincount(nodes)[nodes] >= min_count
        # Sharing takes attention out of the fused kernel, so it must save much of the cache.
        if is_shared.sum() < max((len(nodes) + new_tokens.sum()) / 4, KEY_BLOCK * sequence_count):
            is_shared[:] = False
        self.shared_lengths = np.bincount(sequences[is_shared], minlength=sequence_count)
        self._prompt_widths = prompt_nodes.lengths - self.shared_lengths
        self.capacity = self.round_up_width(int((self._prompt_widths + new_tokens).max()))

        columns = executor.tree.positions[nodes] - self.shared_lengths[sequences]
        prompt_rows = np.zeros((sequence_count, self._prompt_widths.max()), np.int64)
        prompt_rows[sequences[~is_shared], columns[~is_shared]] = executor.node_rows[
            nodes[~is_shared]
        ]
        shared_nodes, shared_indices = np.unique(nodes[is_shared], return_inverse=True)
        is_ancestor = np.zeros((sequence_count, len(shared_nodes)), bool)
        is_ancestor[sequences[is_shared], shared_indices] = True
        self._prompt_rows = self._to_tensor(prompt_rows)
        self._is_ancestor = self._to_tensor(is_ancestor)
        self._first_positions = self._to_tensor(self.shared_lengths)
        self._shared_positions = self._to_tensor(executor.tree.positions[shared_nodes])
        shared_rows = self._to_tensor(executor.node_rows[shared_nodes])
        self._shared = {
            layer: [buffer[shared_rows].transpose(0, 1).float().contiguous() for buffer in buffers]
            for layer, buffers in (self._node_buffers.items() if len(shared_nodes) else ())
        }
        self._buffers: dict[object, list[Tensor]] = {}
        self.width = 0

    def round_up_width(self, width: int) -> int:
        """Return the next of a few widths, so that consecutive steps have the same shapes."""
        block = max(get_profile(self._device).width_block, 1 << max(width.bit_length() - 4, 0))
        return -(-width // block) * block

    def allocate_slots(self, slot_count: int) -> None:
        """Allocate each layer's cache: slots x key heads x `capacity` x head width."""
        for layer, buffers in self._node_buffers.items():
            self._buffers[layer] = [
                buffer.new_empty(slot_count, buffer.shape[1], self.capacity, buffer.shape[2])
                for buffer in buffers
            ]

    def reserve_columns(self, width: int) -> None:
        """Initialize the first `width` columns, since a mask does not hide a NaN."""
        if width > self.width:
            for buffers in self._buffers.values():
                for buffer in buffers:
                    buffer[:, :, self.width : width] = 0
            self.width = width

    def load_prompts(self, slots: IntArray, sequences: IntArray) -> None:
        """Copy the unshared prompt keys and values of `sequences` into `slots`."""
        width = int(self._prompt_widths[sequences].max())
        self.reserve_columns(self.round_up_width(width))
        rows, targets = (
            self._prompt_rows[self._to_tensor(sequences), :width],
            self._to_tensor(slots),
        )
        for layer, buffers in self._buffers.items():
            for buffer, node_buffer in zip(buffers, self._node_buffers[layer], strict=True):
                buffer[targets, :, :width] = node_buffer[rows].transpose(1, 2)

    def move_slots(self, sources: IntArray, targets: IntArray) -> None:
        """Copy the keys and values of the slots `sources` to the slots `targets`."""
        source_slots, target_slots = self._to_tensor(sources), self._to_tensor(targets)
        for buffers in self._buffers.values():
            for buffer in buffers:
                buffer[target_slots, :, : self.width] = buffer[source_slots, :, : self.width]

    def prepare_step(self, sequences: Tensor, positions: Tensor, width: int) -> None:
        """Set each slot's sequence and its token's position, and the columns to attend over."""
        self._sequences, self._positions, self._step_width = sequences, positions[:, None], width
        self._slots = torch.arange(len(sequences), device=self._device)
        self._columns = positions - self._first_positions[sequences]
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, call: AttentionCall) -> Tensor:
        keys, values = self._buffers[call.layer]
        keys[self._slots, :, self._columns] = call.key
        values[self._slots, :, self._columns] = call.value
        keys, values = (buffer[: len(call.key), :, : self._step_width] for buffer in (keys, values))
        if call.window not in self._masks:
            self._masks[call.window] = self._build_mask(call.window, call.query.dtype)
        mask = self._masks[call.window]
        if not self._shared:
            return attend_masked(call, call.query[:, None], keys, values, mask)[:, 0]

        shared_keys, shared_values = self._shared[call.layer]
        query = call.query.float().unflatten(1, (keys.shape[1], -1))
        shared_products = torch.einsum("shgd,hnd->shgn", query, shared_keys)
        products = torch.cat([shared_products, query @ keys.float().mT], 3)
        shared_weights, weights = compute_weights(call, products, mask[:, None]).split(
            [shared_keys.shape[1], self._step_width], 3
        )
        output = torch.einsum("shgn,hnd->shgd", shared_weights, shared_values)
        output += weights.to(values.dtype) @ values
        return output.flatten(1, 2).to(values.dtype)

    def _build_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return slots x 1 x keys, with the shared keys first."""
        distances = self._columns[:, None] - torch.arange(self._step_width, device=self._device)
        is_visible = distances >= 0
        if self._shared:
            is_visible = torch.cat([self._is_ancestor[self._sequences], is_visible], 1)
            distances = torch.cat([self._positions - self._shared_positions, distances], 1)
        if window is not None:
            is_visible &= distances < window
        return build_mask(is_visible, dtype)[:, None]

    def _to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self._device)
