"""A short comparison of an execution path with plain, unpadded forward passes of the model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.engine.batches import ReadingBatch, RequestBatch
from harness.engine.failures import require_finite
from harness.engine.logits import to_numpy
from harness.models import loading
from harness.spec.requests import Edit, Generation, Ids, Request, Vectors

# The largest accepted root mean square error of a position's logits, in their standard deviations.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
MIN_DEVIATION = 0.01
# Rounding can switch a token's expert in a mixture of experts. Unlike a fault in the path, that
# does not recur with other tokens, so a comparison that fails is repeated with others.
MAX_TRIALS = 3
WATCHED_COUNT = 32


class SelfCheck:
    """A few requests that differ in length, share a prefix, take an edit and generate."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.tolerance = TOLERANCES[model.dtype]
        self._config = model.config.get_text_config()
        self._edited_layer = (len(loading.get_decoder_layers(model)) - 1) // 2
        self._compute_logits = cache(self._run_plain_pass)

    def measure_lookahead(self) -> float:
        """Return how much a prompt's logits change when the tokens after it are replaced."""

        def compare_continuations(ids: Ids) -> float:
            first, second = (
                self._compute_logits(ids[:7], tokens, False)[:1] for tokens in (ids[7:9], ids[-2:])
            )
            return _compute_error(first[:, ids], second, ids)

        return self._run_trials(compare_continuations)

    def measure_error(self, read_batch: Callable[[RequestBatch], ReadingBatch]) -> float:
        """Return the largest error among the positions that `read_batch` reads."""
        zeros = np.zeros((1, self._config.hidden_size), np.float32)
        edit = Edit((self._edited_layer,), zeros, 0.5, "replace")

        def compare_readings(ids: Ids) -> float:
            scoring = [
                Request(ids[:7], score=(ids[7:10],), watch=ids),
                Request(ids[:4] + ids[10:11], score=(ids[11:14],), edit=edit, watch=ids),
            ]
            generating = [
                Request(ids[:4] + ids[14:19], generate=Generation(2), watch=ids),
                Request(ids[:3], generate=Generation(2), edit=edit, watch=ids),
            ]
            errors = []
            for requests in (scoring, generating):
                readings = read_batch(RequestBatch.from_requests(requests))
                for request, reading in zip(requests, readings, strict=True):
                    (tokens,) = reading.sequences
                    logits = self._compute_logits(
                        request.prompt, tokens.ids[:-1], bool(request.edit)
                    )
                    errors.append(_compute_error(tokens.watched, logits, ids))
            return float(np.max(errors))

        return self._run_trials(compare_readings)

    def _run_trials(self, compare: Callable[[Ids], float]) -> float:
        """Return the error of the first trial that is within the tolerance, or else the last."""
        # The middle of a vocabulary holds no special token, such as a placeholder for an image.
        size = self._config.vocab_size
        tokens = np.linspace(size // 8, size // 2, WATCHED_COUNT).astype(int)
        for trial in range(MAX_TRIALS):
            if (error := compare(tuple((tokens + trial).tolist()))) <= self.tolerance:
                break
        return error

    def _run_plain_pass(self, prompt: Ids, continuation: Ids, is_edited: bool) -> Vectors:
        """Return the logits from the last token of `prompt` on."""

        def halve_state(module: torch.nn.Module, args: Any, output: Any) -> None:
            states: Tensor = output[0] if isinstance(output, Sequence) else output
            states[0, len(prompt) - 1] *= 0.5

        input_ids = torch.tensor([prompt + continuation], device=self.model.device)
        with ExitStack() as hooks:
            if is_edited:
                layer = loading.get_decoder_layers(self.model)[self._edited_layer]
                hooks.enter_context(layer.register_forward_hook(halve_state))
            logits = self.model(input_ids=input_ids, use_cache=False).logits
        rows = to_numpy(logits[0, len(prompt) - 1 :])
        require_finite(rows, "logit", self.model)
        return rows


def _compute_error(actual: Vectors, expected: Vectors, tokens: Ids) -> float:
    """Return the largest error of a row of `actual`, the logits of `tokens`, against all logits."""
    # A shift of a whole row changes no probability, and is much of the rounding error in 16 bits.
    errors = np.std(actual - expected[:, tokens], axis=1)
    return float(np.max(errors / np.maximum(expected.std(axis=1), MIN_DEVIATION)))
