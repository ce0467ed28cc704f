"""Which token `Generation` selects from given logits, and how far another token is from that."""

import numpy as np
from numpy.typing import NDArray

from harness.spec.requests import Generation, Ids

type Floats = NDArray[np.float64]


def choose_token(logits: Floats, generation: Generation, prompt: Ids, step: int) -> int:
    """Return token number `step` of the response to `prompt`, given that step's `logits`."""
    if not generation.temperature:
        return int(logits.argmax())
    scores = _perturb_logits(logits, generation, prompt, step)
    return int(np.where(_measure_nucleus_depth(logits, generation)[0], scores, -np.inf).argmax())


def compute_shortfall(
    token: int, logits: Floats, generation: Generation, prompt: Ids, step: int
) -> float:
    """Return about how far each of `logits` must move, in nats, for `token` to be selected.

    It is 0 where `choose_token` selects `token`, or one that ties with it.
    """
    if not generation.temperature:
        return float(logits.max() - logits[token]) / 2
    scores = _perturb_logits(logits, generation, prompt, step)
    in_nucleus, distances = _measure_nucleus_depth(logits, generation)
    # Each better token must either lose its lead or leave the nucleus.
    rival_gap = np.minimum(scores - scores[token], distances)[in_nucleus].max()
    return float(max(rival_gap, 0.0 if in_nucleus[token] else distances[token])) / 2


def _perturb_logits(logits: Floats, generation: Generation, prompt: Ids, step: int) -> Floats:
    """Return `logits` plus SplitMix64's Gumbel noise, multiplied by the temperature."""
    counters = np.arange(1, len(logits) + 1, dtype=np.uint64) + np.uint64(step << 32)
    words = np.uint64(generation.compute_noise_key(prompt)) + counters * 0x9E3779B97F4A7C15
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    words ^= words >> 31
    uniforms = np.minimum(((words >> 11) + 0.5) / 2**53, 1 - 2**-24)
    return np.asarray(logits - generation.temperature * np.log(-np.log1p(-uniforms)))


def _measure_nucleus_depth(
    logits: Floats, generation: Generation
) -> tuple[NDArray[np.bool_], Floats]:
    """Return which tokens are in the nucleus, and each one's distance to its edge in nats.

    A token crosses the edge by changing rank with a token on the other side, or through a change
    in the log-odds of all the tokens above it.
    """
    if generation.top_p == 1:
        return np.ones(len(logits), dtype=np.bool_), np.full(len(logits), np.inf)
    descending = -np.sort(-logits)
    weights = np.exp((descending - descending[0]) / generation.temperature)
    cumulative = np.concatenate([[0.0], np.cumsum(weights)])
    mass_above = cumulative[np.searchsorted(-descending, -logits)] / cumulative[-1]
    in_nucleus = mass_above < generation.top_p
    rank_gaps = np.where(
        in_nucleus,
        logits - logits.max(where=~in_nucleus, initial=-np.inf),
        logits[in_nucleus].min() - logits,
    )
    with np.errstate(divide="ignore"):
        log_odds = np.log(mass_above * (1 - generation.top_p)) - np.log(
            (1 - mass_above) * generation.top_p
        )
    return in_nucleus, np.minimum(rank_gaps, generation.temperature * np.abs(log_odds))
