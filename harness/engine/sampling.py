"""Token selection with the counter-based noise that `Generation` defines."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from harness.engine.profiles import get_profile
from harness.spec.requests import Generation, Ids

# SplitMix64's constants as signed integers, whose products wrap around in the same way.
INCREMENT, FIRST_MULTIPLIER, SECOND_MULTIPLIER = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class Sampler:
    """The decoding settings of some requests, on `device`."""

    def __init__(
        self, generations: Sequence[Generation], prompts: Sequence[Ids], device: torch.device
    ) -> None:
        keys = [
            generation.compute_noise_key(prompt) if generation.temperature else 0
            for generation, prompt in zip(generations, prompts, strict=True)
        ]
        settings = [(generation.temperature, generation.top_p) for generation in generations]
        self._keys = torch.as_tensor(np.array(keys, np.uint64).view(np.int64), device=device)
        self._settings = torch.tensor(settings, dtype=torch.float32, device=device)
        self._is_greedy = not any(temperature for temperature, _ in settings)
        self._has_nucleus = any(top_p < 1 for _, top_p in settings)

    def select_tokens(
        self, logits: Tensor, summary: Tensor, requests: Tensor, steps: Tensor
    ) -> Tensor:
        """Return token number `steps[i]` of `requests[i]`, from row `i` of `logits`.

        `summary` is the result of `summarize_logits`.
        """
        top_tokens = summary[:, 0].long()
        if self._is_greedy:
            return top_tokens
        temperatures, top_ps = self._settings[requests].T
        keys = self._keys[requests] + (steps << 32) * INCREMENT
        # The noise takes several 64-bit temporaries for each logit.
        row_count = max(get_profile(logits.device).reduced_logits // 4 // logits.shape[1], 1)
        columns = (logits, summary[:, 1], temperatures, top_ps, keys)
        parts = zip(*(column.split(row_count) for column in columns), strict=True)
        sampled = torch.cat([self._sample_tokens(*part) for part in parts])
        return torch.where(temperatures > 0, sampled, top_tokens)

    def _sample_tokens(
        self, logits: Tensor, top_logits: Tensor, temperatures: Tensor, top_ps: Tensor, keys: Tensor
    ) -> Tensor:
        temperatures = torch.where(temperatures > 0, temperatures, 1)
        weights = (logits - top_logits[:, None]).div_(temperatures[:, None]).exp_()
        # The noise is -log of an exponential variate, so this ratio has the same maximum.
        scores = weights / generate_exponentials(keys, logits.shape[1])
        tokens = scores.argmax(1, keepdim=True)
        if not self._has_nucleus:
            return tokens[:, 0]
        limits = torch.where(top_ps < 1, top_ps * weights.sum(1), torch.inf)
        # A token outside the nucleus excludes every less probable one, so few rounds are needed.
        while True:
            is_higher = logits > logits.gather(1, tokens)
            is_rejected = ((weights * is_higher).sum(1) >= limits) & is_higher.any(1)
            if not is_rejected.any():
                return tokens[:, 0]
            candidates = torch.where(is_higher, scores, -1).argmax(1, keepdim=True)
            tokens = torch.where(is_rejected[:, None], candidates, tokens)


def generate_exponentials(keys: Tensor, count: int) -> Tensor:
    """Return `exp(-noise)` for the first `count` outputs of SplitMix64 from each of `keys`."""
    bits = keys[:, None] + torch.arange(1, count + 1, device=keys.device).mul_(INCREMENT)
    bits.bitwise_xor_(_shift_right(bits, 30)).mul_(FIRST_MULTIPLIER)
    bits.bitwise_xor_(_shift_right(bits, 27)).mul_(SECOND_MULTIPLIER)
    bits.bitwise_xor_(_shift_right(bits, 31))
    uniforms = _shift_right(bits, 11).float().add_(0.5).mul_(2.0**-53).clamp_(max=1 - 2.0**-24)
    return uniforms.neg_().log1p_().neg_()


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Shift as an unsigned integer does."""
    return (bits >> count).bitwise_and_((1 << 64 - count) - 1)
