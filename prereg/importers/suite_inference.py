"""Infer a plan's factors, `expect` and `subtasks` from the metadata of a directory of logs."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from harness.errors import InputError
from harness.spec.layout import Level
from prereg.importers.expectations import MODEL, Levels
from prereg.importers.pilot_files import PilotFile
from prereg.importers.results_files import FILTER
from prereg.study.command_arguments import SUBTASK

FACTOR_KEYS = (MODEL, "revision", "num_fewshot", "temperature", "max_tokens", "seed")
# A seed is expected only where it is a factor: it rarely belongs to a claim.
SETTING_KEYS = ("revision", "num_fewshot", "temperature", "max_tokens")
SHARED_MEASURE = "score"


def infer_file_levels(files: Sequence[PilotFile]) -> list[Levels]:
    """Return the levels of each of `files`: the fewest settings that distinguish a task's logs.

    Files without metadata are levels of `model`, by name, if they repeat each other's rows.

    Raises:
        InputError: Two logs of one task have the same settings, or a level lacks a task.
    """
    metadata = [file.rows.metadata.to_dict() for file in files]
    if not any(metadata):
        return _infer_levels_from_names(files)
    keys = [key for key in FACTOR_KEYS if all(key in settings for settings in metadata)]
    subsets = (subset for size in range(len(keys) + 1) for subset in combinations(keys, size))
    models = list(dict.fromkeys(str(settings.get(MODEL)) for settings in metadata))
    for subset in subsets:
        identities = [tuple(map(settings.get, (SUBTASK, *subset))) for settings in metadata]
        if len(set(identities)) == len(files) and (MODEL in subset or len(models) == 1):
            _check_crossing(identities, subset)
            names = _shorten_names(models)
            return [
                {
                    key: names[str(settings[key])] if key == MODEL else settings[key]
                    for key in subset
                }
                for settings in metadata
            ]
    names_by_settings: dict[str, list[str]] = {}
    for file, settings in zip(files, metadata, strict=True):
        names_by_settings.setdefault(str(settings), []).append(file.rows.name)
    duplicates = next((group for group in names_by_settings.values() if len(group) > 1), [])
    raise InputError(
        f"No setting distinguishes {' and '.join(duplicates[:2]) or 'the logs'}. Draft from a "
        "directory with one log for each task and model."
    )


def infer_expectations(
    files: Sequence[PilotFile], file_levels: Sequence[Levels], has_final_models: bool
) -> list[dict[str, Any]]:
    """Return the entries of `expect` that every one of `files` meets at its levels.

    Unless `has_final_models`, the files' own models are placeholders, and are not expected.
    """
    metadata = [file.rows.metadata.to_dict() for file in files]
    factors = list(file_levels[0])
    keys = [
        key
        for key in dict.fromkeys((*factors, MODEL, *SETTING_KEYS))
        if has_final_models or key not in (MODEL, "revision")
    ]
    entries: dict[tuple[tuple[str, Level], ...], dict[str, Level]] = {}
    scopes = [[], *([name] for name in (*factors, SUBTASK)), [*factors, SUBTASK]]
    for key in keys:
        # The broadest scope within which the setting is constant.
        for scope in scopes:
            values: dict[tuple[tuple[str, Level], ...], set[Level | None]] = {}
            for settings, levels in zip(metadata, file_levels, strict=True):
                known = {SUBTASK: settings.get(SUBTASK, ""), **levels}
                where = tuple((name, known[name]) for name in scope)
                values.setdefault(where, set()).add(settings.get(key))
            if all(len(distinct) == 1 for distinct in values.values()):
                for where, (value,) in values.items():
                    if value is not None:
                        entries.setdefault(where, {})[key] = value
                break
    return [
        ({"where": dict(where)} if where else {}) | settings
        for where, settings in sorted(entries.items(), key=lambda entry: len(entry[0]))
        if has_final_models or MODEL not in dict(where)
    ]


def infer_subtasks(files: Sequence[PilotFile]) -> dict[str, dict[str, Any]]:
    """Return `subtasks`, where the tasks of `files` have no common metric or differ in filters."""
    by_task = {file.rows.metadata.task: file for file in files if file.rows.metadata.task}
    has_common_measure = bool(list_common_measures(files))
    filters = {
        task: tuple(file.table[FILTER].dropna().unique()) if FILTER in file.table else ()
        for task, file in by_task.items()
    }
    subtasks: dict[str, dict[str, Any]] = {}
    for task, file in by_task.items():
        if len(filters[task]) > 1 and len(set(map(frozenset, filters.values()))) > 1:
            subtasks.setdefault(task, {})[FILTER] = filters[task][0]
        if not has_common_measure and file.rows.measures:
            subtasks.setdefault(task, {})["columns"] = {SHARED_MEASURE: file.rows.measures[0]}
    return subtasks


def list_common_measures(files: Sequence[PilotFile]) -> list[str]:
    """Return the tools' own scores that all of `files` have, with the main one first."""
    return [name for name in files[0].rows.measures if all(name in f.rows.measures for f in files)]


def _infer_levels_from_names(files: Sequence[PilotFile]) -> list[Levels]:
    table = pd.concat([file.table for file in files])
    columns = [name for name in table.columns if table[name].notna().all()]
    has_level_column = any(
        all(file.table[name].nunique() == 1 for file in files)
        and table[name].nunique() == len(files)
        for name in columns
    )
    first, last = files[0].table.iloc[:, 0], files[-1].table.iloc[:, 0]
    if len(files) == 1 or has_level_column or not first.isin(last).any():
        return [{} for _ in files]
    paths = [PurePosixPath(file.rows.name) for file in files]
    for names in ([path.stem for path in paths], [path.parent.name for path in paths]):
        if len(set(names)) == len(files) and all(names):
            return [{MODEL: name} for name in names]
    return [{MODEL: str(path)} for path in paths]


def _check_crossing(identities: Sequence[tuple[Any, ...]], keys: Sequence[str]) -> None:
    present, tasks = set(identities), dict.fromkeys(identity[0] for identity in identities)
    for levels in dict.fromkeys(identity[1:] for identity in identities):
        for task in (task for task in tasks if (task, *levels) not in present):
            words = " ".join(f"{key}={level}" for key, level in zip(keys, levels, strict=True))
            raise InputError(
                f'There is no log of the task "{task}" for {words}. Draft from a directory with '
                "one log for each task and model."
            )


def _shorten_names(models: Sequence[str]) -> dict[str, str]:
    """Map each of `models` to its last path component, if those are distinct."""
    short_names = {model: PurePosixPath(model).name or model for model in models}
    is_distinct = len(set(short_names.values())) == len(models)
    return short_names if is_distinct else {model: model for model in models}
