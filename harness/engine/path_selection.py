"""Select the fastest execution path that reproduces a model's plain forward passes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from transformers import PreTrainedConfig, PreTrainedModel

from harness.engine import padded_forward, shared_prefix
from harness.engine.batches import ReadingBatch, RequestBatch
from harness.engine.failures import is_memory_error
from harness.engine.profiles import get_profile
from harness.engine.self_check import SelfCheck
from harness.engine.staged_model import StagedModel, UnsupportedModelError
from harness.errors import InputError
from harness.spec.requests import Decode

type ReadBatch = Callable[[RequestBatch], ReadingBatch]

# Settings that restrict attention in sequences that are longer than those of the self-check.
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size", "index_topk")


@dataclass(frozen=True)
class ExecutionPaths:
    """The paths that passed the self-check.

    `read_tree` is None if the shared-prefix path failed it, and `reason` then says how. It serves
    sequences of up to `max_tree_length` tokens. `read_padded` serves any, but padding changes the
    result of those that are longer than `max_padded_length`, which need `read_unpadded`.
    """

    read_tree: ReadBatch | None
    read_padded: ReadBatch
    read_unpadded: ReadBatch
    reason: str | None
    max_tree_length: float
    max_padded_length: float


def select_paths(model: PreTrainedModel, decode: Decode) -> ExecutionPaths:
    """Run the self-check on the causal `model`, and return the paths that pass it.

    Raises:
        InputError: if the model attends to later tokens, or no path reproduces its logits.
    """
    check, config = SelfCheck(model), model.config.get_text_config()
    if (lookahead := check.measure_lookahead()) > check.tolerance:
        raise InputError(
            f"The {config.model_type} model is not causal: a token's logits change by "
            f"{lookahead:.2g} standard deviations with the tokens after it, expected 0. Name a "
            "causal language model."
        )
    read_padded, read_unpadded = (
        partial(padded_forward.read_batch, model, decode=decode, batch_tokens=batch_tokens)
        for batch_tokens in (get_profile(model.device).padded_tokens, 0)
    )
    max_length = get_rope_limit(config)
    stage_model = cache(partial(StagedModel, model))

    def read_tree(batch: RequestBatch) -> ReadingBatch:
        return shared_prefix.read_batch(stage_model(), batch, decode)

    if getattr(config, "attn_temperature_tuning", False):
        # The scale changes only after thousands of rows, which the self-check does not reach.
        tree_failure: str | None = "the model scales queries by their row, not by their position"
        max_length = min(max_length, config.floor_scale - 1)
    else:
        tree_failure = _find_failure(check, read_tree)
    if not tree_failure:
        # The tree applies only a window that the layers pass to attention, not one in a mask.
        windows = [getattr(config, name, None) for name in WINDOW_SETTINGS]
        sizes = {size for size in windows if isinstance(size, int) and size > 0}
        max_tree_length = min(
            [max_length, *(size for size in sizes if size not in stage_model().windows)]
        )
        return ExecutionPaths(
            read_tree, read_padded, read_unpadded, None, max_tree_length, max_length
        )
    reason = f"the shared-prefix path failed its self-check ({tree_failure})"
    if not (padded_failure := _find_failure(check, read_padded)):
        return ExecutionPaths(None, read_padded, read_unpadded, reason, 0, max_length)
    if failure := _find_failure(check, read_unpadded):
        raise InputError(
            f"The harness cannot reproduce plain forward passes of this {config.model_type} model, "
            f"even one sequence at a time ({failure}). Use `dtype: float32`, or another model."
        )
    reason += f", and so did padded batches ({padded_failure})"
    return ExecutionPaths(None, read_unpadded, read_unpadded, reason, 0, 0)


def get_rope_limit(config: PreTrainedConfig) -> float:
    """Return the length beyond which position embeddings depend on a batch's longest sequence."""
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)


def _find_failure(check: SelfCheck, read_batch: ReadBatch) -> str | None:
    """Return how `read_batch` fails `check`, or None if it passes."""
    try:
        error = check.measure_error(read_batch)
    except Exception as exception:  # The model's own code can raise anything on such inputs.
        if isinstance(exception, InputError) or is_memory_error(exception):
            raise
        if isinstance(exception, UnsupportedModelError):
            return str(exception)
        return f"the model raised {type(exception).__name__}"
    if error <= check.tolerance:
        return None
    return f"logits differ by {error:.2g} standard deviations; the limit is {check.tolerance:g}"
