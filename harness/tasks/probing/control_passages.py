"""Control passages with the same token count as the passage that they replace."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice

import numpy as np

MAX_ATTEMPTS = 200


def shuffle_passage(
    passage: str, rng: np.random.RandomState, count_tokens: Callable[[str], int]
) -> str | None:
    """Return `passage` with its words permuted, or None if no permutation has its token count.

    `count_tokens` returns the length of the prompt that contains a passage.
    """
    words = passage.split()
    orders = ([words[index] for index in rng.permutation(len(words))] for _ in count())
    candidates = (" ".join(order) for order in islice(orders, MAX_ATTEMPTS) if order != words)
    return _find_matching_length(candidates, count_tokens(passage), count_tokens)


def build_unrelated_passage(
    passage: str, other_passages: Sequence[str], count_tokens: Callable[[str], int]
) -> str | None:
    """Return `other_passages` joined and truncated to the token count of `passage`, or None.

    Each attempt starts at a later passage, and truncates at a word boundary.
    """
    token_count = count_tokens(passage)

    def truncate_passages(start_index: int) -> str:
        words = " ".join((*other_passages[start_index:], *other_passages)).split()
        lengths = range(1, len(words) + 1)
        last_index = bisect_left(
            lengths, token_count, key=lambda n: count_tokens(" ".join(words[:n]))
        )
        return " ".join(words[: last_index + 1])

    return _find_matching_length(
        map(truncate_passages, range(len(other_passages))), token_count, count_tokens
    )


def _find_matching_length(
    candidates: Iterator[str], token_count: int, count_tokens: Callable[[str], int]
) -> str | None:
    return next((text for text in candidates if count_tokens(text) == token_count), None)
