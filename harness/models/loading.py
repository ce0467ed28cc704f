"""Load a model from a local directory exactly as it was saved, or refuse it."""

import os
import platform
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from harness.errors import InputError
from harness.models.checkpoint_files import ADAPTER_CONFIG
from harness.models.verbosity import silence_transformers
from harness.spec.models import ModelKind

AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "embedding": "AutoModel",
    "classifier": "AutoModelForSequenceClassification",
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
LIBRARIES = ("torch", "transformers", "peft", "numpy", "scikit-learn")
LOAD_ERRORS = (OSError, ValueError, TypeError, KeyError, RuntimeError, ImportError, SafetensorError)
# The names that `torch.get_float32_matmul_precision` has for the values of `fp32_precision`.
MATMUL_PRECISIONS = {"none": "highest", "ieee": "highest", "tf32": "high", "bf16": "medium"}

# Modules that text never passes through: other modalities, and multi-token prediction.
_NON_TEXT_KEY = re.compile(r"(model\.)?((embed_)?(vision|visual|audio)\w*|multi_modal\w*|mtp\w*)\.")


def get_device() -> torch.device:
    """Return the GPU of this process's torchrun rank, or the CPU if there is no GPU.

    Raises:
        InputError: if the machine has more ranks than GPUs.
    """
    if not torch.cuda.is_available():
        return torch.device("cpu")
    rank, gpu_count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if rank >= gpu_count:
        raise InputError(
            f"LOCAL_RANK is {rank}, and this machine has {gpu_count} GPUs. "
            f"Pass --nproc-per-node {gpu_count} to torchrun."
        )
    return torch.device("cuda", rank)


def use_device() -> AbstractContextManager[Any]:
    """Make `get_device()` this thread's current GPU, so that no rank allocates on GPU 0."""
    device = get_device()
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def get_device_name() -> str:
    """Return the product name of `get_device()`."""
    if get_device().type == "cuda":
        return torch.cuda.get_device_name(get_device())
    return torch.cpu.get_capabilities().get("cpu_name") or f"{platform.machine()} CPU"


def load_model(
    directory: Path,
    kind: ModelKind,
    dtype: str,
    *,
    device: torch.device | None = None,
    allow_unused_weights: bool = False,
) -> PreTrainedModel:
    """Return the model in `directory`, frozen and in eval mode, on `device` or `get_device()`.

    No pickle is read, and no remote code or hub kernel runs. The device "meta" validates the
    checkpoint without allocating its weights.

    Raises:
        InputError: if the checkpoint is not exactly a model of `kind`, or does not fit the device.
    """
    if dtype not in DTYPES:
        raise InputError(f'`dtype` is "{dtype}", expected one of {", ".join(DTYPES)}.')
    config, device = read_config(directory, kind), device or get_device()
    try:
        with silence_transformers():
            model, report = _select_auto_class(config, kind).from_pretrained(
                directory,
                dtype=DTYPES[dtype],
                device_map=device,
                local_files_only=True,
                use_safetensors=True,
                use_kernels=False,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"{directory} does not fit in the memory of {device} in {dtype}: "
            f"{get_first_line(error)} Use a larger device, or amend the model's `dtype`."
        ) from None
    except LOAD_ERRORS as error:
        raise _create_load_error(directory, kind, error) from error
    _validate_keys(model, report, directory, kind, allow_unused_weights)
    return cast(PreTrainedModel, model.eval().requires_grad_(False))


def read_config(directory: Path, kind: ModelKind) -> Any:
    """Return the config in `directory`.

    Raises:
        InputError: if there is none, or it shows that a model of `kind` would not load exactly.
    """
    if (directory / ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{directory} holds {ADAPTER_CONFIG}, expected a model with no adapter. Name the base "
            "model here, and the adapter, in a directory of its own, under `adapters`."
        )
    if not (directory / "config.json").is_file():
        raise InputError(f"{directory} has no config.json. Name a model that transformers saved.")
    try:
        with silence_transformers():
            config = transformers.AutoConfig.from_pretrained(
                directory, local_files_only=True, trust_remote_code=False
            )
            is_unknown_quantization = _has_unknown_quantization(config)
    except Exception as error:  # A config's field validators have no narrower base class.
        raise _create_load_error(directory, kind, error) from error
    if is_unknown_quantization:
        raise InputError(
            f"{directory} has the `quant_method` {get_quantization(config)['quant_method']!r}, "
            "which transformers does not implement. Name an unquantized checkpoint."
        )
    if kind == "causal" and (setting := _find_bidirectional_setting(config)):
        raise InputError(
            f"{directory} has {setting}, expected a causal decoder, in which no token attends to "
            "a later one. Name a causal language model."
        )
    return config


def get_quantization(config: Any) -> Any:
    """Return the quantization settings of `config` or of its text config, or None."""
    configs = (config, config.get_text_config())
    return next(filter(None, (getattr(c, "quantization_config", None) for c in configs)), None)


def get_model_kind(model: PreTrainedModel) -> ModelKind:
    """Return the kind that `model` was loaded as."""
    if type(model).__name__.endswith("ForSequenceClassification"):
        return "classifier"
    return "causal" if model.can_generate() else "embedding"


def get_decoder_layers(model: PreTrainedModel) -> torch.nn.ModuleList:
    """Return the layers of `model` that edits and captures index."""
    count = model.config.get_text_config().num_hidden_layers
    lists = (m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))
    return next(layers for layers in lists if len(layers) == count)


def describe_environment() -> dict[str, str]:
    """Return what determines a reading's last digits. It names no user, host or path."""
    facts = {name: version(name) for name in LIBRARIES}
    facts |= {"python": platform.python_version(), "system": platform.system()}
    if get_device().type == "cuda":
        kernels = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        matmul: Any = torch.backends.cuda.matmul
    else:
        kernels = torch.backends.cpu.get_cpu_capability()
        matmul = cast(Any, torch.backends.mkldnn).matmul
    precision = MATMUL_PRECISIONS.get(matmul.fp32_precision, matmul.fp32_precision)
    return facts | {"device": get_device_name(), "kernels": kernels, "float32_matmul": precision}


def format_names(names: Iterable[str]) -> str:
    """Return the first three of `names` in sorted order, and the count of the others."""
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, as a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".:") + "."


def _select_auto_class(config: Any, kind: ModelKind) -> Any:
    """Return the class for `kind`. A multimodal model that is given no image is a text model."""
    if (
        kind == "causal"
        and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    ):
        return transformers.AutoModelForImageTextToText
    return getattr(transformers, AUTO_CLASSES[kind])


def _has_unknown_quantization(config: Any) -> bool:
    """Return whether transformers would skip the quantization, and read the integers as weights."""
    if not (quantization := get_quantization(config)):
        return False
    from transformers.quantizers.auto import AutoHfQuantizer

    return not AutoHfQuantizer.supports_quant_method(quantization)


def _find_bidirectional_setting(config: Any) -> str | None:
    """Return the setting of `config` that lets a token attend to later ones, if there is one."""
    for part in (config, config.get_text_config()):
        if getattr(part, "is_encoder_decoder", False):
            return "`is_encoder_decoder: true`"
        if getattr(part, "is_causal", None) is False:
            return "`is_causal: false`"
        if getattr(part, "use_bidirectional_attention", None) in (True, "all"):
            return "`use_bidirectional_attention`"
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    ):
        return f'the encoder `model_type` "{config.model_type}"'
    return None


def _validate_keys(
    model: PreTrainedModel, report: Any, directory: Path, kind: ModelKind, allow_unused: bool
) -> None:
    # Mean pooling never reads BERT's pooler, and many embedding checkpoints omit it.
    optional_prefixes = ("pooler.",) if kind == "embedding" else ()
    if missing := [key for key in report["missing_keys"] if not key.startswith(optional_prefixes)]:
        raise InputError(
            f"{directory} lacks weights that a {kind} model needs ({format_names(missing)}), so "
            "they would be random. Name a complete checkpoint of that kind."
        )
    unused = [key for key in report["unexpected_keys"] if not _is_detached(model, kind, key)]
    if unused and not allow_unused:
        raise InputError(
            f"{directory} has weights that {type(model).__name__} would ignore "
            f"({format_names(unused)}), so it is a different model. Name a checkpoint whose "
            "weights match its config.json."
        )


def _is_detached(model: PreTrainedModel, kind: ModelKind, key: str) -> bool:
    """Return whether the unused weight `key` belongs to a module that cannot affect an output."""
    if kind == "causal":
        return _NON_TEXT_KEY.match(key) is not None
    # An encoder's checkpoint often keeps the heads of its pretraining, such as `cls` and `pooler`.
    module_name = key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return all(getattr(parent, module_name, None) is None for parent in (model, model.base_model))


def _create_load_error(directory: Path, kind: ModelKind, error: Exception) -> InputError:
    advice = (
        "Install that package, or name an unquantized checkpoint."
        if isinstance(error, ImportError)
        else "It needs complete safetensors weights of an architecture in transformers."
    )
    return InputError(
        f"{directory} does not load as a {kind} model: {get_first_line(error)} {advice}"
    )
