"""Run the nodes of a tree through the model's own layers.

Every node passes one layer before any passes the next. So a layer's weights stay in cache from
chunk to chunk, and its keys and values can be dropped at once unless decoding needs them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from harness.engine.attention import activate_attention
from harness.engine.edits import EditTerms, RowEdits
from harness.engine.prefix_tree import ROOT, UNEDITED, PrefixTree
from harness.engine.profiles import get_profile
from harness.engine.staged_model import LayerArguments, StagedModel
from harness.engine.tree_attention import NodeCache, TreeAttention
from harness.spec.ragged import IntArray

# Fewer nodes than this cost less in other nodes' chunks than in a chunk that stops early.
MIN_EARLY_STOP_NODES = 64


@dataclass(frozen=True)
class _Chunk:
    """Consecutive rows that pass `layers` together. Before those, they equal `unedited_rows`."""

    layers: range
    unedited_rows: Tensor
    attention: TreeAttention
    arguments: list[LayerArguments]


class TreeExecutor:
    """The hidden states of `output_nodes` and of their ancestors, after `depth` layers.

    An edited node starts after its first edited layer, from the state of the node that it copies.
    States, keys and values are stored in rows, in execution order; `node_rows` maps nodes to rows.
    """

    def __init__(
        self,
        staged: StagedModel,
        tree: PrefixTree,
        terms: EditTerms,
        output_nodes: IntArray,
        depth: int,
        keeps_layers: bool,
    ) -> None:
        self.staged, self.tree, self.depth = staged, tree, depth
        start_layers = np.minimum(terms.first_layers + 1, staged.max_start_layer)
        self._start_layers = np.where(
            tree.edit_requests == UNEDITED, 0, start_layers[tree.edit_requests]
        )
        groups = list(self._group_nodes(output_nodes))
        nodes = np.concatenate([[ROOT], *(group for _, group in groups)], dtype=np.int64)
        self.node_rows = np.full(len(tree), ROOT)
        self.node_rows[nodes] = np.arange(len(nodes))
        self.cache = NodeCache(len(nodes), keeps_layers)
        self._edits = RowEdits(terms, tree.edit_requests[nodes], tree.positions[nodes])
        width = staged.model.config.get_text_config().hidden_size
        self._states = torch.empty(len(nodes), width, dtype=torch.float32, device=staged.device)
        self._chunks = [
            self._build_chunk(layers, members)
            for layers, group in groups
            for members in self._split_group(group)
        ]

    def run_layers(self, capture_nodes: IntArray, capture_layers: IntArray) -> Tensor:
        """Run the tree, and return the output of `capture_layers[i]` at `capture_nodes[i]`."""
        is_copy = capture_layers + 1 < self._start_layers[capture_nodes]
        capture_nodes = np.where(is_copy, self.tree.unedited_nodes[capture_nodes], capture_nodes)
        states = self._states
        captured = states.new_empty(len(capture_nodes), states.shape[1])
        for layer in range(self.depth):
            for chunk in self._chunks:
                self._advance_chunk(chunk, layer)
            self._edits.apply(layer, states)
            if len(indices := np.flatnonzero(capture_layers == layer)):
                rows = self._to_tensor(self.node_rows[capture_nodes[indices]])
                captured[self._to_tensor(indices)] = states[rows]
        return captured

    def compute_logits(self, rows: Tensor) -> Tensor:
        """Return the logits of `rows`, once every layer has run."""
        return self.staged.compute_logits(self._states.index_select(0, rows))

    def _advance_chunk(self, chunk: _Chunk, layer: int) -> None:
        rows, states = chunk.attention.rows, self._states
        if layer in chunk.layers:
            with activate_attention(chunk.attention):
                states[rows] = self.staged.run_layer(layer, states[rows], chunk.arguments)
        elif layer < chunk.layers.start:
            for buffer in self.cache.buffers[layer] if self.cache.keeps_layers else ():
                buffer[rows] = buffer.index_select(0, chunk.unedited_rows)
            if layer + 1 == chunk.layers.start:
                states[rows] = states.index_select(0, chunk.unedited_rows)

    def _group_nodes(self, output_nodes: IntArray) -> Iterator[tuple[range, IntArray]]:
        """Yield the nodes that run each range of layers, after all that they depend on."""
        tree, start_layers = self.tree, self._start_layers
        is_needed = tree.mark_ancestors(output_nodes)
        is_needed[ROOT] = False
        copies = np.flatnonzero(is_needed & (start_layers > 0))
        stop_layers = np.where(is_needed, self.depth, 0)
        # An unedited node that only serves edited copies stops where the last of them starts.
        copies = copies[~is_needed[tree.unedited_nodes[copies]]]
        if len(originals := np.unique(tree.unedited_nodes[copies])):
            stops_early = len(originals) >= MIN_EARLY_STOP_NODES
            stop_layer = start_layers[copies].max() if stops_early else self.depth
            stop_layers[originals] = min(stop_layer, self.depth)

        nodes = np.flatnonzero(stop_layers)
        keys = np.stack([-stop_layers[nodes], start_layers[nodes]])
        order = np.lexsort(keys)
        is_boundary = np.diff(keys[:, order], prepend=1).any(0)
        for group in np.split(nodes[order], np.flatnonzero(is_boundary)[1:]) if len(nodes) else ():
            yield range(start_layers[group[0]], stop_layers[group[0]]), group

    def _split_group(self, nodes: IntArray) -> Iterator[IntArray]:
        """Yield consecutive chunks of `nodes`, which are in preorder."""
        positions, profile = self.tree.positions[nodes], get_profile(self.staged.device)
        path_starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
        path_stops = np.append(path_starts[1:], len(nodes))
        is_long = path_stops - path_starts >= profile.min_path_rows
        long_starts = set(path_starts[is_long].tolist())
        bounds = sorted({0, len(nodes), *long_starts, *path_stops[is_long].tolist()})
        for start, stop in pairwise(bounds):
            count = 1 if start in long_starts else -(-(stop - start) // profile.chunk_rows)
            yield from np.array_split(nodes[start:stop], count)

    def _build_chunk(self, layers: range, nodes: IntArray) -> _Chunk:
        tree = self.tree
        fields = (
            tree.tokens[nodes],
            tree.positions[nodes],
            self.node_rows[tree.unedited_nodes[nodes]],
        )
        tokens, positions, unedited_rows = self._to_tensor(np.stack(fields))
        attention = TreeAttention(tree, nodes, self.node_rows, self.cache)
        embeddings, arguments = self.staged.embed_tokens(tokens, positions)
        if layers.start == 0:
            self._states[attention.rows] = embeddings
        return _Chunk(layers, unedited_rows, attention, arguments)

    def _to_tensor(self, values: IntArray) -> Tensor:
        return torch.as_tensor(values, device=self.staged.device)
