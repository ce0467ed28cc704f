"""One decoding step for all slots, in fixed shapes and with its state on the device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from harness.engine.attention import activate_attention
from harness.engine.edits import DecodingEdits
from harness.engine.logits import build_token_rows, stack_watched, summarize_logits
from harness.engine.profiles import get_profile
from harness.engine.sampling import Sampler
from harness.engine.slot_attention import SlotAttention
from harness.engine.staged_model import StagedModel
from harness.spec.requests import TOKEN_COLUMNS, Generation, Request

NO_TOKEN = -1


class SlotState(NamedTuple):
    """A vector with an entry for each slot, for each field.

    The slot feeds `tokens` at `positions` of `sequences`, and the result is row `cursors` of that
    sequence's table. It is finished once its cursor has reached its entry in `limits`.
    """

    sequences: Any
    tokens: Any
    positions: Any
    cursors: Any
    limits: Any


class DecodingStep:
    """Advances `slot_count` slots that decode `requests`.

    `state` holds the fields of `SlotState` as rows. `tables` holds each sequence's token rows:
    the generated ones from row 0, and the marker's from row `marker_offset`.
    """

    def __init__(
        self,
        staged: StagedModel,
        requests: list[Request],
        generations: Sequence[Generation],
        attention: SlotAttention,
        edits: DecodingEdits,
        slot_count: int,
    ) -> None:
        self._staged, self._attention, self._edits = staged, attention, edits
        device = staged.device
        self._sampler = Sampler(generations, [request.prompt for request in requests], device)
        self.marker_offset = max(generation.max_tokens for generation in generations)
        # Finished slots write to the last row, which nothing reads.
        row_count = self.marker_offset + max(len(g.marker) for g in generations) + 1
        forced_tokens = np.full((len(requests), row_count), NO_TOKEN)
        stop_count = max(len(generation.stop_tokens) for generation in generations)
        stop_tokens = np.full((len(requests), stop_count), NO_TOKEN)
        for index, generation in enumerate(generations):
            forced_tokens[index, self.marker_offset :][: len(generation.marker)] = generation.marker
            stop_tokens[index, : len(generation.stop_tokens)] = generation.stop_tokens
        self._forced_tokens, self._stop_tokens, self._watched = (
            torch.as_tensor(array, device=device)
            for array in (forced_tokens, stop_tokens, stack_watched(requests))
        )
        width = len(TOKEN_COLUMNS) + self._watched.shape[1]
        self.tables = torch.zeros(
            len(requests), row_count, width, dtype=torch.float32, device=device
        )
        self.state = torch.zeros(
            len(SlotState._fields), slot_count, dtype=torch.long, device=device
        )
        self._graph: tuple[tuple[int, int], torch.cuda.CUDAGraph, Tensor] | None = None

    @contextmanager
    def hook_model(self) -> Iterator[None]:
        """Make the model's own `forward` attend over the slots and apply the edits."""
        layers, dtype = self._staged.layers, self._staged.dtype
        with ExitStack() as stack:
            stack.enter_context(activate_attention(self._attention))
            for layer in list(self._edits.stages_by_layer):
                hook = partial(self._edit_output, layer)
                stack.enter_context(layers[layer].register_forward_hook(hook))
            stack.enter_context(
                layers[0].register_forward_pre_hook(lambda _, args: (args[0].float(), *args[1:]))
            )
            stack.enter_context(
                layers[-1].register_forward_hook(lambda _, args, output: output.to(dtype))
            )
            yield

    def advance_slots(self, slot_count: int, width: int) -> None:
        """Decode one token in each unfinished slot of the first `slot_count`.

        `width` is the number of cache columns to attend over.
        """
        if get_profile(self._staged.device).cuda_graphs:
            logits = self._replay_graph(slot_count, width)
        else:
            logits = self._compute_logits(slot_count, width)
        sequences, tokens, positions, cursors, limits = self.state[:, :slot_count]
        is_active = cursors < limits
        rows = torch.where(is_active, cursors, -1)
        summary = summarize_logits(logits)
        forced = self._forced_tokens[sequences, rows]
        is_generated = forced == NO_TOKEN
        selected = self._sampler.select_tokens(logits, summary, sequences, cursors)
        selected = torch.where(is_generated, selected, forced)
        lookups = torch.cat([selected[:, None], self._watched[sequences]], 1)
        slots = torch.arange(slot_count, device=logits.device)
        self.tables[sequences, rows] = build_token_rows(logits, summary, slots, lookups)

        cursors += is_active
        is_stop_token = (self._stop_tokens[sequences] == selected[:, None]).any(1) & is_generated
        limits.copy_(torch.where(is_stop_token | ~summary[:, 3].isfinite(), cursors, limits))
        # A finished slot repeats its last input, which leaves its cache as it is.
        continues = cursors < limits
        tokens.copy_(torch.where(continues, selected, tokens))
        positions += continues

    def _compute_logits(self, slot_count: int, width: int) -> Tensor:
        """Run the model on the slots' tokens, with no transfer to or from the host."""
        state = SlotState(*self.state[:, :slot_count])
        self._attention.prepare_step(state.sequences, state.positions, width)
        self._edits.prepare_step(state.sequences, state.positions)
        return self._staged.run_model(state.tokens[None], state.positions[None])

    def _replay_graph(self, slot_count: int, width: int) -> Tensor:
        """Replay `_compute_logits`, or run it and capture it if the shapes have changed."""
        if self._graph and self._graph[0] == (slot_count, width):
            self._graph[1].replay()
            return self._graph[2]
        self._graph = None
        logits, graph = self._compute_logits(slot_count, width), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._graph = (slot_count, width), graph, self._compute_logits(slot_count, width)
        return logits

    def _edit_output(self, layer: int, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._edits.apply(layer, output[0])[None]
