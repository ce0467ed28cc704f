"""The shared-prefix path: read requests in trees, each as large as memory allows."""

from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch

from harness.engine.batches import NO_EDIT, ReadingBatch, RequestBatch
from harness.engine.captures import reshape_captured, resolve_captures
from harness.engine.edits import DecodingEdits, EditTerms
from harness.engine.forward import TreeExecutor
from harness.engine.generation import SlotScheduler
from harness.engine.logits import LogitSource, stack_watched, to_numpy
from harness.engine.prefix_tree import PrefixTree, TokenTrie, count_shared_tokens
from harness.engine.profiles import compute_cache_bytes, get_profile
from harness.engine.staged_model import StagedModel
from harness.spec.ragged import IntArray, Ragged, compute_offsets
from harness.spec.requests import Decode, Ids, Reading, Request


@torch.inference_mode()
def read_batch(staged: StagedModel, batch: RequestBatch, decode: Decode) -> ReadingBatch:
    """Return the readings of `batch`, in which either every request generates or none does."""
    terms = EditTerms(batch, staged.device)
    groups = list(_partition_requests(staged, batch, terms))
    with staged.enable_tree_mode():
        parts = [TreeBatch(staged, batch, terms, group).read_requests(decode) for group in groups]
    return ReadingBatch.concatenate(parts).select_readings(np.argsort(np.concatenate(groups)))


def _partition_requests(
    staged: StagedModel, batch: RequestBatch, terms: EditTerms
) -> Iterator[IntArray]:
    """Yield the indices of the requests of each tree."""
    max_nodes = get_profile(staged.device).max_tree_nodes
    if batch.templates[0].generate:
        max_nodes = max(compute_cache_bytes(staged.model) // staged.token_bytes, 1)
    # Sorting puts prompts with a common prefix in the same tree.
    prompts = sorted({template.prompt for template in batch.templates})
    ranks = {prompt: rank for rank, prompt in enumerate(prompts)}
    template_fields = [
        (ranks[template.prompt], len(template.prompt), sum(map(len, template.score)))
        for template in batch.templates
    ]
    prompt_ranks, lengths, score_lengths = np.array(template_fields)[batch.template_indices].T
    is_edited = batch.edit_indices != NO_EDIT
    order = np.lexsort([terms.first_layers, is_edited, prompt_ranks])
    costs = (score_lengths + np.maximum(lengths - terms.first_positions, 0))[order]
    starts_prompt = np.diff(prompt_ranks[order], prepend=-1) > 0
    shared_counts = starmap(count_shared_tokens, pairwise([(), *prompts]))
    costs[starts_prompt] += np.array([*map(len, prompts)]) - [*shared_counts]
    tree_count = -(-costs.sum() // max_nodes)
    tree_indices = compute_offsets(costs)[:-1] * tree_count // (costs.sum() + 1)
    # A prompt's unedited requests stay in one tree, so that they agree to the bit.
    tree_indices = np.maximum.accumulate(tree_indices * (starts_prompt | is_edited[order]))
    yield from np.split(order, np.flatnonzero(np.diff(tree_indices)) + 1)


class TreeBatch:
    """The requests at `request_indices` of `batch`, as one tree.

    Nodes are first listed for each template, in its unedited trie. Array operations then map them
    to the nodes of each request, so that the cost of a request does not include Python code.
    """

    def __init__(
        self, staged: StagedModel, batch: RequestBatch, terms: EditTerms, request_indices: IntArray
    ) -> None:
        self.staged, self.terms, self.request_indices = staged, terms, request_indices
        used, self.template_indices = np.unique(
            batch.template_indices[request_indices], return_inverse=True
        )
        self.templates = [batch.templates[index] for index in used.tolist()]
        sequences = [_list_input_sequences(template) for template in self.templates]
        self.trie = trie = TokenTrie(sequence for group in sequences for sequence in group)
        template_nodes = []
        for prompt, *others in sequences:
            suffixes = (trie.paths[sequence][len(prompt) + 1 :] for sequence in others)
            nodes = np.concatenate([trie.paths[prompt], *suffixes])
            template_nodes.append(nodes[np.argsort(trie.positions[nodes], kind="stable")])
        self.tree = PrefixTree(
            trie, Ragged.from_lists(template_nodes), self.template_indices, terms, request_indices
        )

    def read_requests(self, decode: Decode) -> ReadingBatch:
        """Run the tree, and return the reading of each request."""
        templates, paths = self.templates, self.trie.paths
        generates = templates[0].generate is not None
        scored = self._locate_nodes([self._list_scoring_nodes(t) for t in templates])
        captured = self._locate_nodes(
            [self._list_capture_nodes(t) if t.capture else () for t in templates]
        )
        last_nodes = self._locate_nodes(
            [paths[t.prompt][-1:] if t.distribution else () for t in templates]
        )
        # Decoding begins by feeding the last prompt token.
        prefilled = self._locate_nodes(
            [paths[t.prompt][1:-1] if generates else () for t in templates]
        )
        capture_layers = self._expand_lists(
            [np.repeat(t.capture, len(resolve_captures(t))) if t.capture else () for t in templates]
        ).values
        output_nodes = np.concatenate([r.values for r in (scored, captured, last_nodes, prefilled)])
        depth = len(self.staged.layers)
        if generates:
            # Even a tree of one-token prompts must run, to allocate each layer's cache.
            output_nodes = output_nodes if len(output_nodes) else np.array([1])
        elif len(output_nodes) == len(captured.values):
            depth = int(capture_layers.max(initial=-1)) + 1
        executor = TreeExecutor(self.staged, self.tree, self.terms, output_nodes, depth, generates)
        states = to_numpy(executor.run_layers(captured.values, capture_layers))

        vocabulary_size = self.staged.model.config.get_text_config().vocab_size
        source = LogitSource(executor.compute_logits, vocabulary_size, self.staged.device)
        readings = self._score_continuations(source, executor.node_rows[scored.values], scored)
        distributions = iter(source.compute_distributions(executor.node_rows[last_nodes.values]))
        has_arrays = np.array([bool(t.capture or t.distribution) for t in templates])
        for index in np.flatnonzero(has_arrays[self.template_indices]).tolist():
            template = templates[self.template_indices[index]]
            readings.arrays[index] = arrays = {}
            if template.capture:
                rows = states[captured.offsets[index] : captured.offsets[index + 1]]
                arrays["states"] = reshape_captured(template, rows)
            if template.distribution:
                arrays["distribution"] = next(distributions)
        if not generates:
            return readings
        requests = [templates[index] for index in self.template_indices.tolist()]
        edits = DecodingEdits(self.terms, self.request_indices, prefilled.lengths + 1)
        generated = SlotScheduler(executor, requests, prefilled, edits, decode).generate_sequences()
        return ReadingBatch.from_readings(
            [
                Reading((*reading.sequences, *sequences), reading.arrays)
                for reading, sequences in zip(readings, generated, strict=True)
            ]
        )

    def _score_continuations(
        self, source: LogitSource, rows: IntArray, scored: Ragged
    ) -> ReadingBatch:
        templates = self.templates
        tokens = self._expand_lists(
            [[token for ids in t.score for token in ids] for t in templates]
        )
        lengths = self._expand_lists([[*map(len, template.score)] for template in templates])
        watched = stack_watched(templates)[self.template_indices[scored.list_indices]]
        return ReadingBatch(
            table=source.build_table(rows, tokens.values, watched),
            sequence_offsets=compute_offsets(lengths.values),
            reading_offsets=lengths.offsets,
            watch_counts=np.array([len(t.watch) for t in templates])[self.template_indices],
            stops=np.full(len(lengths.values), None),
            texts=np.full(len(lengths.values), None),
            arrays=np.full(len(self.template_indices), None),
        )

    def _list_scoring_nodes(self, template: Request) -> list[int]:
        """Return the trie node that predicts each scored token."""
        prompt, paths = template.prompt, self.trie.paths
        return [
            node
            for tokens in template.score
            for node in paths[prompt + tokens[:-1]][len(prompt) :][: len(tokens)].tolist()
        ]

    def _list_capture_nodes(self, template: Request) -> IntArray:
        """Return the trie node of each captured state, layer by layer."""
        sequence = template.prompt + (template.score[0] if template.captures_continuation else ())
        positions = np.array(resolve_captures(template), np.int64)
        return np.tile(self.trie.paths[sequence][positions + 1], len(template.capture))

    def _expand_lists(self, template_lists: list[Any]) -> Ragged:
        """Return each request's list, given each template's."""
        return Ragged.from_lists(template_lists).select_lists(self.template_indices)

    def _locate_nodes(self, template_lists: list[Any]) -> Ragged:
        """Return each request's tree nodes, given each template's trie nodes."""
        return self.tree.locate_nodes(self._expand_lists(template_lists))


def _list_input_sequences(template: Request) -> list[Ids]:
    """Return the prompt, then the inputs that continue it. A last scored token is no input."""
    continuations = [tokens[:-1] for tokens in template.score]
    if template.captures_continuation:
        continuations += template.score
    return [template.prompt, *(template.prompt + tokens for tokens in continuations)]
