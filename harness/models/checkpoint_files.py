"""List the files of a model or adapter directory that can change an output. It needs no torch."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from harness.errors import InputError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODEL_WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
PROCESSOR_TEMPLATE = "chat_template.json"
TEMPLATE_PATTERNS = ("chat_template.jinja", PROCESSOR_TEMPLATE, "additional_chat_templates/*.jinja")

# Every name that a tokenizer class of transformers reads. A test compares them with its source.
TOKENIZER_PATTERNS = (
    "added_tokens.json",
    "bpe.codes",
    "byte_maps.json",
    "dict.txt",
    "emoji.json",
    "merges.txt",
    "normalizer.json",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer*.json",
    "vocab.txt",
    "word_pronunciation.json",
    "word_shape.json",
    "*vocab*.json",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.tokenizer",
)
# The names of the weight files follow from these.
METADATA_PATTERNS = (
    "config.json",
    "config.*.json",
    "generation_config.json",
    "*.safetensors.index.json",
    ADAPTER_CONFIG,
    *TOKENIZER_PATTERNS,
    *TEMPLATE_PATTERNS,
)


def list_output_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files in `directory` that loading can read.

    Raises:
        InputError: if a config or a shard index is malformed.
    """
    patterns = [ADAPTER_CONFIG] if (directory / ADAPTER_CONFIG).is_file() else METADATA_PATTERNS
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    names = [path.relative_to(directory).as_posix() for path in paths]
    names = [name for name in names if is_metadata_file(name)] + list_weight_files(directory)
    return sorted({name for name in names if (directory / name).is_file()})


def is_metadata_file(name: str) -> bool:
    """Return whether the relative path `name` is a config, tokenizer or chat template file."""
    path = PurePosixPath(name)
    return not path.name.startswith(".") and any(map(path.full_match, METADATA_PATTERNS))


def list_weight_files(directory: Path) -> list[str]:
    """Return the relative paths that transformers or peft would read weights from.

    The files may be absent, so that a download can call this once it has the metadata.

    Raises:
        InputError: if a config or a shard index is malformed, or names a path outside `directory`.
    """
    if (directory / ADAPTER_CONFIG).is_file():
        return [ADAPTER_WEIGHTS]
    explicit_name = read_json_object(directory / "config.json").get("transformers_weights")
    names = _validate_paths([explicit_name], directory) if explicit_name else []
    names = names or [MODEL_WEIGHTS, SHARD_INDEX]
    # transformers reads the index only where there is no single file.
    entry_name = next((name for name in names if (directory / name).is_file()), "")
    if not entry_name.endswith(".index.json"):
        return names
    weight_map = read_json_object(directory / entry_name).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f'{directory / entry_name} has no "weight_map". Save the model again.')
    return [*names, *_validate_paths(weight_map.values(), directory)]


def has_chat_template(directory: Path) -> bool:
    """Return whether the model in `directory` has a chat template, in any of its locations."""
    has_file = any(any(directory.glob(pattern)) for pattern in TEMPLATE_PATTERNS)
    config = read_json_object(directory / "tokenizer_config.json")
    return has_file or bool(config.get("chat_template"))


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if there is no such file.

    Raises:
        InputError: if the file does not hold a JSON object.
    """
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, expected a JSON object.")
    return content


def _validate_paths(names: Iterable[Any], directory: Path) -> list[str]:
    paths = sorted({PurePosixPath(str(name)) for name in names})
    for path in paths:
        is_safetensors = path.name.endswith((".safetensors", ".safetensors.index.json"))
        if path.is_absolute() or ".." in path.parts or not is_safetensors:
            raise InputError(
                f'{directory} loads weights from "{path}", expected a .safetensors file inside '
                "that directory. Save the model again with save_pretrained."
            )
    return list(map(str, paths))
