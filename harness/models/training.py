"""Train a LoRA adapter beside the loaded model, with a loss on the target tokens only."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import peft
import torch
from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel

from harness.errors import InputError
from harness.models import adapters
from harness.spec.requests import Example, Training

MAX_GRADIENT_NORM = 1.0


def train_adapter(model: PreTrainedModel, training: Training) -> list[tuple[bytes, bytes]]:
    """Return the adapter's config and weights after each epoch, as peft saves them.

    The same `training` gives the same bytes on the same device. `model` is left unchanged.

    Raises:
        InputError: if the gradient is not finite, or a batch does not fit the device.
    """
    name = f"training {training.checkpoints[0]}"
    config: dict[str, Any] = {
        "r": training.rank,
        "lora_alpha": training.alpha,
        "target_modules": "all-linear",
        "fan_in_fan_out": model.config.model_type == "gpt2",
    }
    saved_config = json.dumps({"peft_type": "LORA", "task_type": "CAUSAL_LM", **config}).encode()
    adapters.add_adapter(model, name, peft.LoraConfig(**config), training.seed)
    try:
        with _use_deterministic_algorithms(), torch.enable_grad():
            return [(saved_config, weights) for weights in _run_epochs(model, name, training)]
    except torch.OutOfMemoryError:
        raise InputError(
            f'Training "{training.checkpoints[0]}" with `batch` {training.batch} does not fit in '
            f"the memory of {model.device}. Run again on a larger device, or amend `batch`."
        ) from None
    finally:
        adapters.drop_adapter(model, name)
        adapters.select_adapter(model, None)
        model.requires_grad_(False)


def _run_epochs(model: PreTrainedModel, name: str, training: Training) -> Iterator[bytes]:
    """Yield the serialized weights of the adapter `name` after each epoch."""
    adapters.select_adapter(model, name)
    model.eval().requires_grad_(False)
    parameters = [p.requires_grad_() for p in adapters.get_adapter_parameters(model, name)]
    optimizer = torch.optim.AdamW(parameters, training.learning_rate, weight_decay=0)
    generator = np.random.RandomState(training.seed)
    for checkpoint in training.checkpoints:
        examples = [training.examples[n] for n in generator.permutation(len(training.examples))]
        for start in range(0, len(examples), training.batch):
            optimizer.zero_grad()
            _compute_loss(model, examples[start : start + training.batch]).backward()
            if not torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM).isfinite():
                raise InputError(
                    f'Training "{checkpoint}" diverged with `learning_rate` '
                    f"{training.learning_rate}. Lower it."
                )
            optimizer.step()
        yield save(adapters.get_adapter_weights(model, name))


@contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    """Select kernels with a fixed order of accumulation, which a GPU's backward pass lacks."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


def _compute_loss(model: PreTrainedModel, batch: Sequence[Example]) -> Tensor:
    """Return the mean loss of the targets. Padding is on the right, so it needs no mask."""
    rows = [example.inputs + example.targets[:-1] for example in batch]
    width = max(map(len, rows))
    ids = torch.tensor([row + (0,) * (width - len(row)) for row in rows], device=model.device)
    predictor_indices = [
        row * width + len(example.inputs) - 1 + step
        for row, example in enumerate(batch)
        for step in range(len(example.targets))
    ]
    targets = [token for example in batch for token in example.targets]

    def select_predictors(module: torch.nn.Module, args: tuple[Tensor]) -> Tensor:
        return args[0].flatten(0, 1)[None, predictor_indices]

    with model.get_output_embeddings().register_forward_pre_hook(select_predictors):
        logits = model(input_ids=ids, use_cache=False).logits[0].float()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(targets, device=model.device))
