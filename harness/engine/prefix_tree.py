"""The tokens of many sequences as one tree, in which a shared prefix is a shared path.

Nodes are numbered in preorder, so node `a` is node `b` or its ancestor exactly when
`a <= b < subtree_ends[a]`.
"""

from collections.abc import Iterable
from itertools import compress, count
from operator import ne

import numpy as np

from harness.engine.edits import UNBOUNDED, EditTerms
from harness.spec.ragged import IntArray, Ragged, compute_offsets
from harness.spec.requests import Ids

ROOT = 0
UNEDITED = -1


class TokenTrie:
    """The distinct prefixes of some unedited token sequences.

    `paths[sequence]` holds ROOT and then a node for each token, so its entry `i` is the node that
    predicts token `i`.
    """

    def __init__(self, sequences: Iterable[Ids]) -> None:
        self.paths: dict[Ids, IntArray] = {}
        tokens, positions = [0], [-1]
        previous: Ids = ()
        path = np.array([ROOT])
        for sequence in sorted(set(sequences)):
            shared = count_shared_tokens(previous, sequence)
            new_nodes = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
            self.paths[sequence] = path = np.concatenate([path[: shared + 1], new_nodes])
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            previous = sequence
        self.tokens, self.positions = np.array(tokens, np.int64), np.array(positions, np.int64)
        self.subtree_ends = np.empty_like(self.tokens)
        for path in self.paths.values():
            self.subtree_ends[path] = path[-1] + 1


class PrefixTree:
    """A trie, and for each variant of edits a copy of the nodes from its first edited position on.

    Tree request `i` is `request_indices[i]` of `terms`. It uses the trie nodes in list
    `template_indices[i]` of `template_nodes`, whose lists begin with their prompt's path and are
    sorted by position.

    For each node, `unedited_nodes` gives the node that it copies, or else itself, and
    `edit_requests` a request of `terms` whose edits it takes, or else UNEDITED.
    """

    def __init__(
        self,
        trie: TokenTrie,
        template_nodes: Ragged,
        template_indices: IntArray,
        terms: EditTerms,
        request_indices: IntArray,
    ) -> None:
        self._trie = trie
        self._fork_positions = terms.first_positions[request_indices]
        _, representatives, variants = np.unique(
            terms.variants[request_indices], return_index=True, return_inverse=True
        )
        # A label orders the nodes by (last unedited ancestor, variant, trie node): a preorder.
        trie_size, variant_count = len(trie.tokens), len(representatives) + 1
        self._stride = trie_size * variant_count
        keys = template_nodes.list_indices * UNBOUNDED + trie.positions[template_nodes.values]
        stops = template_nodes.offsets[template_indices + 1]
        starts = np.searchsorted(keys, template_indices * UNBOUNDED + self._fork_positions)
        starts = np.minimum(starts, stops)
        anchors = template_nodes.values[starts - 1]
        self._origins = anchors * self._stride + (variants + 1) * trie_size
        copies = Ragged.from_ranges(starts, stops)
        edited_labels = self._origins[copies.list_indices] + template_nodes.values[copies.values]
        unedited_labels = np.arange(trie_size) * (self._stride + 1)
        self._labels = labels = np.unique(np.concatenate([unedited_labels, edited_labels]))

        trie_nodes, node_variants = labels % trie_size, labels // trie_size % variant_count
        ends = trie.subtree_ends[trie_nodes]
        end_labels = np.where(node_variants > 0, labels - trie_nodes + ends, ends * self._stride)
        self.subtree_ends = np.searchsorted(labels, end_labels)
        self.tokens, self.positions = trie.tokens[trie_nodes], trie.positions[trie_nodes]
        self.unedited_nodes = np.flatnonzero(node_variants == 0)[trie_nodes]
        self.edit_requests = np.append(UNEDITED, request_indices[representatives])[node_variants]

    def __len__(self) -> int:
        return len(self.tokens)

    def locate_nodes(self, trie_nodes: Ragged) -> Ragged:
        """Return the nodes that stand for list `i` of `trie_nodes` in tree request `i`."""
        requests, values = trie_nodes.list_indices, trie_nodes.values
        is_edited = self._trie.positions[values] >= self._fork_positions[requests]
        labels = np.where(is_edited, self._origins[requests], values * self._stride) + values
        return Ragged(np.searchsorted(self._labels, labels), trie_nodes.offsets)

    def mark_ancestors(self, nodes: IntArray) -> np.ndarray:
        """Return a mask of `nodes` and their ancestors."""
        totals = compute_offsets(np.bincount(nodes, minlength=len(self)))
        is_marked: np.ndarray = totals[self.subtree_ends] > totals[:-1]
        return is_marked


def count_shared_tokens(first: Ids, second: Ids) -> int:
    """Return the length of the common prefix of `first` and `second`."""
    return next(
        compress(count(), map(ne, first, second, strict=False)), min(len(first), len(second))
    )
