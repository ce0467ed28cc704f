"""Reduce logits to the few numbers that a reading keeps, before they leave the cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from harness.engine.profiles import get_profile
from harness.spec.ragged import IntArray
from harness.spec.requests import TOKEN_COLUMNS, Request, Vectors

VOCABULARY_BLOCK = 128


@dataclass(frozen=True)
class LogitSource:
    """`compute_logits` maps a tensor of row indices to their float32 logits."""

    compute_logits: Callable[[Tensor], Tensor]
    vocabulary_size: int
    device: torch.device

    def build_table(self, rows: IntArray, tokens: IntArray, watched: IntArray) -> Vectors:
        """Return a token row for each of `tokens`, in the logits of its entry in `rows`.

        `watched` has a row of token ids for each. Each distinct row's logits are computed once.
        """
        table = np.empty((len(rows), len(TOKEN_COLUMNS) + watched.shape[1]), np.float32)
        if not len(rows):
            return table
        order = np.argsort(rows, kind="stable")
        distinct_rows, ranks = np.unique(rows[order], return_inverse=True)
        step = self._choose_chunk_size(len(distinct_rows))
        counts = np.bincount(ranks // step).tolist()
        lookups = np.column_stack([ranks % step, tokens[order], watched[order]])
        parts = []
        for chunk, lookup in zip(
            torch.as_tensor(distinct_rows, device=self.device).split(step),
            torch.as_tensor(lookups, device=self.device).split(counts),
            strict=True,
        ):
            logits, indices = self.compute_logits(chunk), lookup[:, 0]
            summary = summarize_logits(logits)[indices]
            parts.append(build_token_rows(logits, summary, indices, lookup[:, 1:]))
        table[order] = to_numpy(torch.cat(parts))
        return table

    def compute_distributions(self, rows: IntArray) -> list[Vectors]:
        """Return the log-probability of every token, for each of `rows`."""
        if not len(rows):
            return []
        distinct_rows, ranks = np.unique(rows, return_inverse=True)
        step = self._choose_chunk_size(len(distinct_rows))
        distributions = [
            distribution
            for chunk in torch.as_tensor(distinct_rows, device=self.device).split(step)
            for distribution in to_numpy(self.compute_logits(chunk).log_softmax(1))
        ]
        return [distributions[rank] for rank in ranks]

    def _choose_chunk_size(self, row_count: int) -> int:
        max_size = max(get_profile(self.device).head_logits // self.vocabulary_size, 1)
        return math.ceil(row_count / math.ceil(row_count / max_size))


def stack_watched(requests: list[Request]) -> IntArray:
    """Return the `watch` of each of `requests` as a row, padded with token 0."""
    width = max(len(request.watch) for request in requests)
    rows = [(*request.watch, *[0] * (width - len(request.watch))) for request in requests]
    return np.array(rows, np.int64).reshape(len(requests), width)


def build_token_rows(logits: Tensor, summary: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """Return a token row for each of `rows`, whose `tokens` are its own and then the watched."""
    selected = logits[rows[:, None], tokens]
    return torch.cat([tokens[:, :1].float(), selected[:, :1], summary, selected[:, 1:]], dim=1)


def summarize_logits(logits: Tensor) -> Tensor:
    """Return each row's top token (the first in a tie), top logit, runner-up logit and log Z.

    Log Z is not finite if any logit of the row is not.
    """
    row_count = max(get_profile(logits.device).reduced_logits // logits.shape[1], 1)
    peaks, log_z = map(torch.cat, zip(*map(_reduce_rows, logits.split(row_count)), strict=True))
    # Only maxima without indices are vectorized, so the best block is found first and searched.
    best = peaks.argmax(1, keepdim=True)
    block_size = min(VOCABULARY_BLOCK, logits.shape[1])
    tokens = best * block_size + torch.arange(block_size, device=logits.device)
    block = logits.gather(1, tokens.clamp(max=logits.shape[1] - 1))
    block.masked_fill_(tokens >= logits.shape[1], -math.inf)
    top_logit, offset = block.max(1, keepdim=True)
    runner_up = torch.maximum(
        block.scatter_(1, offset, -math.inf).amax(1, keepdim=True),
        peaks.scatter_(1, best, -math.inf).amax(1, keepdim=True),
    )
    return torch.cat([tokens.gather(1, offset).float(), top_logit, runner_up, log_z], dim=1)


def _reduce_rows(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest logit of each block, and each row's log Z."""
    padded = logits
    if logits.shape[1] > VOCABULARY_BLOCK and (padding := -logits.shape[1] % VOCABULARY_BLOCK):
        padded = pad(logits, (0, padding), value=-math.inf)
    peaks = padded.unflatten(1, (-1, min(VOCABULARY_BLOCK, logits.shape[1]))).amax(2)
    top_logit = peaks.amax(1, keepdim=True)
    log_z = (logits - top_logit).exp_().sum(1, keepdim=True).log_().add_(top_logit)
    # Zero times minus infinity is NaN, so that logit shows in log Z as the other infinity does.
    return peaks, log_z.add_(logits.amin(1, keepdim=True).mul_(0))


def to_numpy(tensor: Tensor) -> Vectors:
    """Return `tensor` as a float32 array on the host."""
    return tensor.detach().float().cpu().numpy()
