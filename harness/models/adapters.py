"""Load LoRA adapters beside a model's weights: completely or not at all, and never merged."""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import PreTrainedModel
lazy import peft
lazy import peft.functional

from harness.errors import InputError
from harness.models.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from harness.models.loading import LOAD_ERRORS, format_names, get_first_line

SAVED_PREFIX = "base_model.model."
# Other LoRA initializations (PiSSA, OLoRA, LoftQ, ...) rewrite the base weights as they load.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
# Any other option must have its default. Some change the base model, as `kasa_config` and
# `modules_to_save` do, and each release of peft adds more.
SUPPORTED_OPTIONS = frozenset(
    (
        *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
        *("use_bdlora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"),
        *("target_modules", "target_parameters", "exclude_modules"),
        *("layers_to_transform", "layers_pattern"),
        # These affect only training, or an initialization that is checked separately.
        *("lora_dropout", "velora_config", "init_lora_weights", "eva_config", "corda_config"),
        *("astra_config", "loftq_config", "lora_ga_config", "qalora_group_size"),
        # These are metadata.
        *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "task_type"),
        *("peft_version", "megatron_core", "runtime_config"),
    )
)


def load_adapter(model: PreTrainedModel, name: str, directory: Path) -> None:
    """Add the LoRA adapter in `directory` to `model`. It applies once `select_adapter` names it.

    Raises:
        InputError: if `name` is taken, a weight is missing or unused, or the adapter would change
            the base model.
    """
    adapter_key = _get_adapter_key(name)
    if adapter_key in _get_adapter_keys(model):
        raise InputError(f'The adapter "{name}" is loaded already. Give each its own name.')
    try:
        config = _read_lora_config(directory)
        weights = load_file(directory / ADAPTER_WEIGHTS)
        add_adapter(model, name, config)
        _set_weights(model, adapter_key, weights)
    except LOAD_ERRORS as error:
        drop_adapter(model, name)
        raise _create_load_error(name, directory, error) from error
    finally:
        model.eval().requires_grad_(False)
        peft.functional.set_adapter(model, [], inference_mode=True)


def has_base_weights(name: str, directory: Path) -> bool:
    """Return whether the adapter `name`, in `directory`, stores copies of base weights.

    Raises:
        InputError: if its config is unsupported, or its weights cannot be read.
    """
    try:
        _read_lora_config(directory)
        with safe_open(directory / ADAPTER_WEIGHTS, "pt") as file:
            return not all(map(_is_lora_weight, file.keys()))
    except LOAD_ERRORS as error:
        raise _create_load_error(name, directory, error) from error


def add_adapter(model: PreTrainedModel, name: str, config: peft.LoraConfig, seed: int = 0) -> None:
    """Add an untrained float32 adapter `name` to `model`, initialized from `seed`."""
    # peft initializes on the CPU, so every device starts from the same weights.
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, model, _get_adapter_key(name))
    peft.functional.cast_adapter_dtype(model, _get_adapter_key(name))


def get_adapter_weights(model: PreTrainedModel, name: str) -> dict[str, torch.Tensor]:
    """Return the weights of the adapter `name`, under the keys that peft saves them with."""
    adapter_key = _get_adapter_key(name)
    weights = peft.get_peft_model_state_dict(model, None, adapter_key, save_embedding_layers=False)
    return {SAVED_PREFIX + key: weight for key, weight in weights.items()}


def get_adapter_parameters(model: PreTrainedModel, name: str) -> list[torch.nn.Parameter]:
    """Return the parameters of `model` that belong to the adapter `name`."""
    adapter_key = _get_adapter_key(name)
    return [value for path, value in model.named_parameters() if adapter_key in path.split(".")]


def drop_adapter(model: PreTrainedModel, name: str) -> None:
    """Remove the adapter `name` from `model`, if it is there."""
    if (adapter_key := _get_adapter_key(name)) in _get_adapter_keys(model):
        peft.functional.set_adapter(model, [], inference_mode=True)
        peft.functional.delete_adapter(model, adapter_key, prefix="lora_")
        del cast(Any, model).peft_config[adapter_key]


def select_adapter(model: PreTrainedModel, name: str | None) -> None:
    """Apply only the adapter `name` in later forward passes, or none if `name` is None.

    Raises:
        InputError: if no such adapter is loaded.
    """
    keys = [] if name is None else [_get_adapter_key(name)]
    if not _get_adapter_keys(model).issuperset(keys):
        raise InputError(f'No adapter named "{name}" is loaded. Check the run\'s `adapters`.')
    if _get_adapter_keys(model):
        # `set_adapter` visits every module of every adapter, so a repeated call is skipped.
        adapted = (m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer))
        if next(adapted).active_adapters != keys:
            peft.functional.set_adapter(model, keys, inference_mode=True)


def _read_lora_config(directory: Path) -> peft.LoraConfig:
    # Given a directory without this file, peft would query the hub.
    if not (directory / ADAPTER_CONFIG).is_file():
        raise ValueError(f"it has no {ADAPTER_CONFIG}.")
    with warnings.catch_warnings(action="ignore"):
        config, defaults = peft.PeftConfig.from_pretrained(str(directory)), peft.LoraConfig()
    if not isinstance(config, peft.LoraConfig):
        raise ValueError(f"its config is a {type(config).__name__}, expected a LoraConfig.")
    options = [
        name
        for name in {field.name for field in fields(config)} - SUPPORTED_OPTIONS
        if getattr(config, name) and getattr(config, name) != getattr(defaults, name)
    ]
    if config.init_lora_weights not in SUPPORTED_INITIALIZATIONS:
        options.append("init_lora_weights")
    if options:
        raise ValueError(f"it sets {format_names(options)}, which is more than a low-rank update.")
    return config


def _set_weights(
    model: PreTrainedModel, adapter_key: str, saved: Mapping[str, torch.Tensor]
) -> None:
    """Copy the low-rank weights of `saved` into `model`. Any others must equal the model's."""
    weights = {key.removeprefix(SAVED_PREFIX): weight for key, weight in saved.items()}
    # peft saves a copy of the embeddings with an adapter that targets them or `lm_head`.
    base_weights = {key: weights.pop(key) for key in list(weights) if not _is_lora_weight(key)}
    if changed := [
        key for key, w in base_weights.items() if not _matches_base_weight(model, key, w)
    ]:
        raise ValueError(f"it replaces weights of the base model ({format_names(changed)}).")
    with warnings.catch_warnings(action="ignore"):
        report: Any = peft.set_peft_model_state_dict(model, weights, adapter_key)
    missing = [key for key in report.missing_keys if adapter_key in key.split(".")]
    if keys := [key.replace(f".{adapter_key}", "") for key in (*missing, *report.unexpected_keys)]:
        raise ValueError(f"its keys and the model's differ ({format_names(keys)}).")


def _is_lora_weight(key: str) -> bool:
    return ".lora_" in key


def _matches_base_weight(model: PreTrainedModel, key: str, saved: torch.Tensor) -> bool:
    """Return whether `saved` equals the weight `key` of `model`, in either one's dtype."""
    try:
        base = attrgetter(key)(model).cpu()
    except AttributeError:
        return False
    return any(torch.equal(saved.to(dtype), base.to(dtype)) for dtype in (base.dtype, saved.dtype))


def _create_load_error(name: str, directory: Path, error: Exception) -> InputError:
    return InputError(
        f'The adapter "{name}" in {directory} does not load: {get_first_line(error)} '
        "Name a LoRA adapter that peft saved as safetensors for this model."
    )


def _get_adapter_key(name: str) -> str:
    """Return a hash of `name`. peft puts it in parameter paths, where a dot would break them."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def _get_adapter_keys(model: PreTrainedModel) -> set[str]:
    return set(getattr(model, "peft_config", ()))
