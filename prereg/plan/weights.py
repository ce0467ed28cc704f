"""Locate a model or adapter, locally or on the hub, and hash the files that affect its output."""

import glob
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

lazy from huggingface_hub import snapshot_download
lazy from huggingface_hub.utils.tqdm import tqdm

from harness.errors import InputError
from harness.models.checkpoint_files import (
    ADAPTER_CONFIG,
    METADATA_PATTERNS,
    MODEL_WEIGHTS,
    has_chat_template,
    is_metadata_file,
    list_output_files,
    list_weight_files,
)
from harness.spec.models import Checkpoint
from ledgers.canonical_json import hash_file
from prereg.study.locks import Model, Weights

# A format-1 lock lists every file at the top level of the directory that has one of these suffixes.
FORMAT_1_SUFFIXES = (".safetensors", ".json", ".txt", ".jinja", ".model", ".tiktoken")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_harness_installed() -> bool:
    """Return whether the packages of the `harness` extra can be imported."""
    return all(map(find_spec, ("torch", "transformers", "huggingface_hub")))


def require_harness() -> None:
    """Raise InputError unless the packages of the `harness` extra can be imported."""
    if not is_harness_installed():
        raise InputError(
            "This needs a model, and so the harness extra. In a clone of prereg-audit, run: "
            "pip install '.[harness]'"
        )


def find_local_directory(study: Path, name: str) -> Path | None:
    """Return the directory that `name` refers to from `study`, or None if it is a hub name."""
    directory = study / Path(name).expanduser()
    return directory if directory.is_dir() or not _HUB_NAME.fullmatch(name) else None


def parse_weights(study: Path, spec: Mapping[str, Any]) -> Weights:
    """Return the weights that `spec` names, with no hashes and only a directory's last name."""
    directory = find_local_directory(study, spec["name"])
    name = spec["name"] if directory is None else Path(spec["name"]).name
    return Weights(name, directory is None, spec.get("revision"), spec.get("subfolder"))


def has_same_name(a: Weights, b: Weights) -> bool:
    """Return whether `a` and `b` come from the same entry of a plan."""
    return (a.name, a.hub, a.revision, a.subfolder) == (b.name, b.hub, b.revision, b.subfolder)


def hash_weights(weights: Weights, directory: Path | None) -> tuple[Weights, Path]:
    """Return `weights` with the current hashes of its files, and the directory that holds them.

    If `directory` is None, the files are downloaded. Locked `weights` that still match are
    returned unchanged.

    Raises:
        InputError: if the files cannot be downloaded, or include no safetensors weights.
    """
    commit = None
    if directory is None:
        directory = download(weights)
        commit = directory.name
    elif weights.revision:
        raise InputError(f'"{weights.name}" is a directory, which has no `revision`. Remove it.')
    directory /= weights.subfolder or ""
    files = hash_model_files(directory)
    if not any(name.endswith(".safetensors") for name in files):
        raise InputError(
            f"{directory} holds no .safetensors weights that transformers or peft would load. "
            "Name a directory that save_pretrained wrote."
        )
    if matches_hashes(weights, files):
        return weights, directory
    chat_template = has_chat_template(directory)
    return replace(
        weights, commit=commit, files=files, chat_template=chat_template, exact_files=True
    ), directory


def hash_model_files(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in `directory` that can change an output, by its path."""
    names = list_output_files(directory)
    with ThreadPoolExecutor() as executor:
        digests = executor.map(hash_file, (directory / name for name in names))
        return dict(zip(names, digests, strict=True))


def matches_hashes(weights: Weights, files: Mapping[str, str]) -> bool:
    """Return whether `files`, from `hash_model_files`, are those of the locked `weights`.

    A format-1 lock is compared on the files that it could list and that can change an output.
    """
    if weights.exact_files:
        return files == weights.files
    is_model = ADAPTER_CONFIG not in weights.files
    expected = {
        name: digest
        for name, digest in weights.files.items()
        if name in files or (is_model and (name == MODEL_WEIGHTS or is_metadata_file(name)))
    }
    actual = {
        name: digest
        for name, digest in files.items()
        if "/" not in name and name.endswith(FORMAT_1_SUFFIXES)
    }
    return actual == expected and any(name.endswith(".safetensors") for name in files)


def download(weights: Weights) -> Path:
    """Download the files of `weights` that can change an output, and return the snapshot's path.

    Raises:
        InputError: with the hub's whole reason, if it does not serve them.
    """
    require_harness()
    snapshot = _download_files(weights, METADATA_PATTERNS)
    pinned, directory = replace(weights, commit=snapshot.name), snapshot / (weights.subfolder or "")
    if MODEL_WEIGHTS in list_weight_files(directory):
        # A repository that has both is loaded from the single file, and its shards are not needed.
        _download_files(pinned, [*METADATA_PATTERNS, MODEL_WEIGHTS])
    names = map(glob.escape, list_weight_files(directory))
    return _download_files(pinned, [*METADATA_PATTERNS, *names])


def find_cached_directory(weights: Weights) -> Path | None:
    """Return the directory of `weights` in the hub's local cache, without any network request."""
    try:
        snapshot = _download_files(weights, ["config.json"], local_files_only=True)
    except InputError:
        return None
    return snapshot / (weights.subfolder or "")


def create_checkpoint(model: Model, directory: Path) -> Checkpoint:
    """Return the locked settings of `model`, whose files are in `directory`."""
    return Checkpoint(
        directory, model.kind, model.dtype, model.chat, model.date, model.template_options
    )


def _download_files(
    weights: Weights, patterns: Sequence[str], local_files_only: bool = False
) -> Path:
    prefix = f"{glob.escape(weights.subfolder)}/" if weights.subfolder else ""
    try:
        snapshot = snapshot_download(
            weights.name,
            revision=weights.commit or weights.revision,
            allow_patterns=[prefix + pattern for pattern in patterns],
            # The hub's "*" also matches "/".
            ignore_patterns=[f"{prefix}*/{p}" for p in METADATA_PATTERNS if p.startswith("*")],
            local_files_only=local_files_only,
            tqdm_class=cast(Any, partial(tqdm, disable=True)),
        )
    except Exception as error:  # The hub's errors have no narrower base class.
        raise InputError(
            f'"{weights.name}" is not a local directory, and its download from the hub failed:\n'
            + _describe_causes(error)
        ) from None
    return Path(snapshot)


def _describe_causes(error: BaseException) -> str:
    """Return the whole message of `error`, and that of its cause if it adds anything."""
    message, cause = str(error).strip(), str(error.__cause__ or "").strip()
    return message if cause in message else f"{message}\n{cause}"
