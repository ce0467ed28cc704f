"""Decode many sequences in a fixed number of slots, which waiting sequences take over."""

from collections.abc import Sequence

import numpy as np
import torch

from harness.engine.decoding_step import DecodingStep, SlotState
from harness.engine.edits import DecodingEdits
from harness.engine.forward import TreeExecutor
from harness.engine.logits import to_numpy
from harness.engine.profiles import compute_cache_bytes, get_profile
from harness.engine.slot_attention import SlotAttention
from harness.spec.ragged import IntArray, Ragged
from harness.spec.requests import TOKEN_COLUMNS, Decode, Generation, Request, Tokens, Vectors

# Slots are reassigned once this share of them is finished, so that shapes seldom change.
REFILL_FRACTION = 1 / 8


class SlotScheduler:
    """Generates for `requests`, whose prompts but for the last token are `prompt_nodes`.

    The host reads the slots' state once for each step, as arrays. It works on single sequences
    only to match stop strings, and once for each sequence to find its marker's slot.
    """

    def __init__(
        self,
        executor: TreeExecutor,
        requests: list[Request],
        prompt_nodes: Ragged,
        edits: DecodingEdits,
        decode: Decode,
    ) -> None:
        staged = executor.staged
        self._requests, self._decode = requests, decode
        self._generations = [request.generate for request in requests if request.generate]
        self._start_positions = prompt_nodes.lengths
        self._last_tokens = np.array([request.prompt[-1] for request in requests])
        self._max_tokens = np.array([generation.max_tokens for generation in self._generations])
        self._marker_lengths = np.array([len(g.marker) for g in self._generations])
        self._has_stop_texts = np.array([bool(g.stop_texts) for g in self._generations])
        self._attention = SlotAttention(
            executor, prompt_nodes, self._max_tokens + self._marker_lengths
        )
        slot_bytes = self._attention.capacity * staged.token_bytes
        self._slot_count = min(
            len(requests),
            get_profile(staged.device).max_slots,
            max(compute_cache_bytes(staged.model) // slot_bytes, 1),
        )
        self._attention.allocate_slots(self._slot_count)
        self._step = DecodingStep(
            staged, requests, self._generations, self._attention, edits, self._slot_count
        )
        self._token_counts = np.zeros(len(requests), np.int64)
        # The longest sequences start first, so that few are left to finish alone.
        self._waiting = np.argsort(-self._max_tokens, kind="stable")

    def generate_sequences(self) -> list[list[Tokens]]:
        """Return each request's response, and then its marker if it has one."""
        state = np.zeros((len(SlotState._fields), self._slot_count), np.int64)
        state = self._refill_slots(state)
        with self._step.hook_model():
            while slot_count := state.shape[1]:
                slots = SlotState(*state)
                columns = slots.positions - self._attention.shared_lengths[slots.sequences]
                width = self._attention.round_up_width(int(columns.max()) + 1)
                self._attention.reserve_columns(width)
                self._step.advance_slots(slot_count, width)
                state = self._step.state[:, :slot_count].cpu().numpy().copy()
                self._match_stop_texts(state)
                slots = SlotState(*state)
                if np.mean(slots.cursors >= slots.limits) >= REFILL_FRACTION:
                    state = self._refill_slots(state)
        tables, offset = to_numpy(self._step.tables), self._step.marker_offset
        sequences = []
        for request, generation, table, count in zip(
            self._requests, self._generations, tables, self._token_counts, strict=True
        ):
            table = table[:, : len(TOKEN_COLUMNS) + len(request.watch)]
            sequences.append([build_response(generation, table[:count], self._decode)])
            if generation.marker:
                sequences[-1].append(Tokens(table[offset : offset + len(generation.marker)]))
        return sequences

    def _match_stop_texts(self, state: IntArray) -> None:
        """Finish the slots whose response holds a stop string."""
        slots = SlotState(*state)
        is_generating = slots.cursors < np.minimum(slots.limits, self._step.marker_offset)
        indices = np.flatnonzero(is_generating & self._has_stop_texts[slots.sequences])
        if len(indices):
            sequences = slots.sequences[indices]
            responses = self._read_tokens(sequences, slots.cursors[indices])
            for slot, sequence, tokens in zip(indices, sequences, responses, strict=True):
                if self._generations[sequence].get_stop_reason(tokens, self._decode):
                    slots.limits[slot] = slots.cursors[slot]
            self._write_state(state)

    def _refill_slots(self, state: IntArray) -> IntArray:
        """Start markers and waiting sequences in finished slots, and drop the remaining ones."""
        slots = SlotState(*state)
        is_finished = slots.cursors >= slots.limits
        has_response = (
            is_finished & (slots.cursors > 0) & (slots.cursors <= self._step.marker_offset)
        )
        self._token_counts[slots.sequences[has_response]] = slots.cursors[has_response]
        needs_marker = has_response & (self._marker_lengths[slots.sequences] > 0)
        self._start_markers(state, np.flatnonzero(needs_marker))

        free_slots = np.flatnonzero(is_finished & ~needs_marker)
        sequences, self._waiting = np.split(self._waiting, [len(free_slots)])
        filled, free_slots = np.split(free_slots, [len(sequences)])
        if len(sequences):
            self._attention.load_prompts(filled, sequences)
            state[:, filled] = SlotState(
                sequences=sequences,
                tokens=self._last_tokens[sequences],
                positions=self._start_positions[sequences],
                cursors=np.zeros_like(sequences),
                limits=self._max_tokens[sequences],
            )
        slot_count = state.shape[1] - len(free_slots)
        if len(targets := free_slots[free_slots < slot_count]):
            sources = np.setdiff1d(np.arange(slot_count, state.shape[1]), free_slots)
            self._attention.move_slots(sources, targets)
            state[:, targets] = state[:, sources]
        self._write_state(state)
        return state[:, :slot_count]

    def _start_markers(self, state: IntArray, indices: IntArray) -> None:
        """Rewind the slots at `indices` to the token before their marker, whose keys they hold."""
        slots, offset = SlotState(*state), self._step.marker_offset
        sequences = slots.sequences[indices]
        responses = self._read_tokens(sequences, slots.cursors[indices])
        for slot, sequence, tokens in zip(indices, sequences, responses, strict=True):
            count = self._generations[sequence].find_marker_slot(tokens, self._decode)
            state[:, slot] = SlotState(
                sequences=sequence,
                tokens=tokens[count - 1] if count else self._last_tokens[sequence],
                positions=self._start_positions[sequence] + count,
                cursors=offset,
                limits=offset + self._marker_lengths[sequence],
            )

    def _read_tokens(self, sequences: IntArray, counts: IntArray) -> list[Sequence[int]]:
        tables = self._step.tables
        tokens = tables[
            torch.as_tensor(sequences, device=tables.device), : counts.max(initial=0), 0
        ]
        return [row[:count] for row, count in zip(tokens.long().tolist(), counts, strict=True)]

    def _write_state(self, state: IntArray) -> None:
        self._step.state[:, : state.shape[1]] = torch.from_numpy(state)


def build_response(generation: Generation, table: Vectors, decode: Decode) -> Tokens:
    """Return the generated sequence whose token rows are `table`, with its stop and text."""
    tokens = table[:, 0].astype(int).tolist()
    return Tokens(
        table,
        generation.get_stop_reason(tokens, decode),
        decode(generation.strip_stop_token(tokens)),
    )
