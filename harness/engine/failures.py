"""Errors for edits that a model cannot take, and for results that must not be recorded."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers import PreTrainedModel

from harness.engine.batches import NO_EDIT, ReadingBatch, RequestBatch
from harness.errors import InputError
from harness.models import loading
from harness.spec.requests import Vectors, resolve_positions

CPU_ALLOCATION_MESSAGE = "can't allocate memory"


def validate_edits(batch: RequestBatch, model: PreTrainedModel) -> None:
    """Raise InputError unless each edit of `batch` fits `model` and its request's prompt.

    The edits of a sweep belong to no `Request`, so no earlier step has checked them.
    """
    config = model.config.get_text_config()
    layer_count, width = config.num_hidden_layers, config.hidden_size
    lengths = np.array([len(template.prompt) for template in batch.templates])
    pairs = zip(batch.edit_indices.tolist(), lengths[batch.template_indices].tolist(), strict=True)
    for edit_index, prompt_length in set(pairs):
        for edit in () if edit_index == NO_EDIT else batch.edits[edit_index]:
            if min(edit.layers) < 0 or max(edit.layers) >= layer_count:
                raise InputError(
                    f"An edit's `layers` must be from 0 to {layer_count - 1}, got {edit.layers}."
                )
            if edit.vectors.shape[-1] != width:
                raise InputError(
                    f"An edit's `vectors` must have the model's width of {width}, "
                    f"got {edit.vectors.shape[-1]}."
                )
            resolve_positions(edit.positions, prompt_length)


def validate_readings(readings: ReadingBatch, model: PreTrainedModel) -> None:
    """Raise InputError if `readings` hold a value that is NaN or infinite."""
    require_finite(readings.table, "logit", model)
    for arrays in filter(None, readings.arrays):
        for name, array in arrays.items():
            require_finite(array, f'value in "{name}"', model)


def require_finite(values: Vectors, subject: str, model: PreTrainedModel) -> None:
    """Raise InputError if any of `values`, which `model` computed, is NaN or infinite."""
    if not np.isfinite(values).all():
        advice = "Check its weights and adapters, and the vectors and scales of the edits"
        if model.dtype == torch.float16:
            advice += ". float16 overflows at 65,504, so try `dtype: bfloat16`"
        raise InputError(
            f"The model computed a NaN or infinite {subject}, expected a finite number. No row of "
            f"this batch is recorded. {advice}."
        )


@contextmanager
def translate_memory_errors(model: PreTrainedModel, max_length: int) -> Iterator[None]:
    """Raise InputError in place of a failed allocation for sequences of up to `max_length`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_memory_error(error):
            raise
        raise InputError(
            f"{loading.get_device_name()} ran out of memory on a batch with sequences of up to "
            f"{max_length:,} tokens, beside {model.get_memory_footprint() / 2**30:.1f} GiB of "
            "weights. The rows recorded so far are kept. Free its memory or use a larger device, "
            "then run again; or amend the plan with a smaller `batch_rows`, a 16-bit `dtype` or "
            "shorter items."
        ) from error


def is_memory_error(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or CPU_ALLOCATION_MESSAGE in str(error)
