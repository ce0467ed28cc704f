"""Attention from the nodes of a tree to their ancestors.

Keys and values are stored once for each node. Neighboring nodes have mostly the same ancestors, so
they form a tile, which gathers the union of their ancestors once and masks it for each node.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from harness.engine.attention import KEY_BLOCK, AttentionCall, attend_masked, build_mask
from harness.engine.prefix_tree import ROOT, PrefixTree
from harness.spec.ragged import IntArray, Ragged, compute_offsets

# Gathering a key costs about as much as attending to it from this many tokens.
GATHER_COST = 8
# Maskless attention scores a whole path, so it pays only if this share of the path is queries.
MIN_CAUSAL_FRACTION = 0.8


class NodeCache:
    """A key and a value for each row: of every layer if `keeps_layers`, else of the latest."""

    def __init__(self, row_count: int, keeps_layers: bool) -> None:
        self.row_count = row_count
        self.keeps_layers = keeps_layers
        self.buffers: dict[object, tuple[Tensor, Tensor]] = {}

    def write(self, call: AttentionCall, rows: slice) -> tuple[Tensor, Tensor]:
        """Store the keys and values of `call` at `rows`, and return those of every row."""
        index = call.layer if self.keeps_layers else (call.key.shape[1:], call.value.shape[1:])
        if index not in self.buffers:
            self.buffers[index] = self._allocate(call.key), self._allocate(call.value)
        keys, values = self.buffers[index]
        keys[rows], values[rows] = call.key, call.value
        return keys, values

    def _allocate(self, states: Tensor) -> Tensor:
        buffer = states.new_empty(self.row_count, *states.shape[1:])
        buffer[ROOT] = 0  # The root pads every tile, and a mask does not hide a NaN.
        return buffer


class Tiles(NamedTuple):
    """`key_rows` is tiles x keys. `mask` is tiles x queries x keys, and is added to the scores."""

    key_rows: Tensor
    mask: Tensor


class TreeAttention:
    """Attention for `nodes`, which ascend and are stored in consecutive rows.

    `node_rows` gives the row in `cache` of every node of `tree`.
    """

    def __init__(
        self, tree: PrefixTree, nodes: IntArray, node_rows: IntArray, cache: NodeCache
    ) -> None:
        self.tree, self.nodes, self.node_rows, self.cache = tree, nodes, node_rows, cache
        self.rows = slice(int(node_rows[nodes[0]]), int(node_rows[nodes[-1]]) + 1)
        self.depth = int(tree.positions[nodes].max()) + 1
        ends = tree.subtree_ends[ROOT + 1 : nodes[-1] + 1]
        candidates = np.flatnonzero(ends > nodes[0]) + ROOT + 1
        # In preorder, the queries that see a key are consecutive.
        bounds = np.searchsorted(nodes, [candidates, tree.subtree_ends[candidates]])
        is_seen = bounds[0] < bounds[1]
        self._key_nodes, self._query_bounds = candidates[is_seen], bounds[:, is_seen]
        self._tiles: dict[int, Tiles] = {}
        self._path: list[Tensor] | None = None

    def __call__(self, call: AttentionCall) -> Tensor:
        window = min(call.window or self.depth, self.depth)
        buffers = self.cache.write(call, self.rows)
        is_unmodified = window == self.depth and call.softcap is None and call.sinks is None
        is_path = len(self._key_nodes) == self.depth
        if is_unmodified and is_path and len(self.nodes) >= MIN_CAUSAL_FRACTION * self.depth:
            return self._attend_causally(call, *buffers)
        if window not in self._tiles:
            self._tiles[window] = self._build_tiles(window, call.query)
        key_rows, mask = self._tiles[window]
        keys, values = (
            buffer.index_select(0, key_rows.view(-1)).unflatten(0, key_rows.shape).transpose(1, 2)
            for buffer in buffers
        )
        query, (tile_count, tile_size, _) = call.query, mask.shape
        if padding := tile_count * tile_size - len(query):
            query = pad(query, (0, 0, 0, 0, 0, padding))
        output = attend_masked(call, query.unflatten(0, (-1, tile_size)), keys, values, mask)
        return output.flatten(0, 1)[: len(self.nodes)]

    def _attend_causally(self, call: AttentionCall, keys: Tensor, values: Tensor) -> Tensor:
        """Attend with no mask, for nodes that are all or most of a single path."""
        if self._path is None:
            indices = self.node_rows[self._key_nodes], self.tree.positions[self.nodes]
            self._path = [torch.as_tensor(array, device=keys.device) for array in indices]
        key_rows, query_positions = self._path
        query = call.query.new_zeros(self.depth, *call.query.shape[1:])
        query.index_copy_(0, query_positions, call.query)
        group_size = query.shape[1] // keys.shape[1]
        keys, values = (
            buffer.index_select(0, key_rows).repeat_interleave(group_size, 1)
            for buffer in (keys, values)
        )
        query, keys, values = (states.transpose(0, 1)[None] for states in (query, keys, values))
        output = scaled_dot_product_attention(query, keys, values, is_causal=True, scale=call.scale)
        return output[0].transpose(0, 1).index_select(0, query_positions)

    def _build_tiles(self, window: int, query: Tensor) -> Tiles:
        firsts, stops = self._query_bounds
        tile_size = _choose_tile_size(len(self.nodes), len(firsts), int((stops - firsts).sum()))
        tile_count = -(-len(self.nodes) // tile_size)
        # The last tile is padded with copies of the last query.
        queries = np.minimum(np.arange(tile_count * tile_size), len(self.nodes) - 1)
        queries = queries.reshape(tile_count, tile_size)
        query_positions = self.tree.positions[self.nodes[queries]]
        key_positions = self.tree.positions[self._key_nodes]

        tiles_by_key = Ragged.from_ranges(firsts // tile_size, (stops - 1) // tile_size + 1)
        keys, tiles = tiles_by_key.list_indices, tiles_by_key.values
        in_window = np.flatnonzero(key_positions[keys] > query_positions.min(1)[tiles] - window)
        order = in_window[np.argsort(tiles[in_window], kind="stable")]
        keys, tiles = keys[order], tiles[order]
        key_counts = np.bincount(tiles)
        columns = np.arange(len(keys)) - compute_offsets(key_counts)[tiles]
        table = np.zeros((4, tile_count, -(-key_counts.max() // KEY_BLOCK) * KEY_BLOCK), np.int32)
        key_fields = (self.node_rows[self._key_nodes], firsts, stops, key_positions)
        table[:, tiles, columns] = np.stack(key_fields)[:, keys]

        key_rows, key_firsts, key_stops, positions = torch.as_tensor(table, device=query.device)
        query_table = np.stack([queries, query_positions], dtype=np.int32)[..., None]
        indices, row_positions = torch.as_tensor(query_table, device=query.device)
        is_visible = (key_firsts[:, None] <= indices) & (indices < key_stops[:, None])
        if window < self.depth:
            is_visible &= row_positions - window < positions[:, None]
        return Tiles(key_rows, build_mask(is_visible, query.dtype))


def _choose_tile_size(query_count: int, key_count: int, pair_count: int) -> int:
    """Balance gathering the shared keys less often against scoring more keys only to mask them."""
    keys_per_query = pair_count / query_count
    private_keys = max((key_count - keys_per_query) / query_count, 1)
    shared_keys = max(keys_per_query - private_keys, 0)
    size = max(round(math.sqrt(GATHER_COST * shared_keys / private_keys)), 1)
    return math.ceil(query_count / math.ceil(query_count / size))
