"""Padded batches of sequences that have nearly the same length."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from harness.spec.requests import Ids, Request


def split_batches(
    requests: Iterable[Request],
    get_length: Callable[[Request], int],
    get_group: Callable[[Request], Hashable],
    max_tokens: int,
) -> Iterator[list[Request]]:
    """Yield batches from one group each, of at most `max_tokens` once padded, or of one request."""
    groups = defaultdict(list)
    for request in sorted(requests, key=lambda request: (get_length(request), request.prompt)):
        groups[get_group(request)].append(request)
    for group in groups.values():
        batch: list[Request] = []
        for request in group:
            if batch and (len(batch) + 1) * get_length(request) > max_tokens:
                yield batch
                batch = []
            batch.append(request)
        yield batch


def pad_sequences(
    sequences: Sequence[Ids], pad_token: int, side: Literal["left", "right"], device: torch.device
) -> dict[str, Tensor]:
    """Return the `input_ids` and `attention_mask` of `sequences`, padded on `side`."""
    width = max(map(len, sequences))

    def pad_row(row: Ids, value: int) -> Ids:
        padding = (value,) * (width - len(row))
        return padding + row if side == "left" else row + padding

    ids = [pad_row(row, pad_token) for row in sequences]
    mask = [pad_row((1,) * len(row), 0) for row in sequences]
    return {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
    }
