"""Compile the keys of a run whose rows come from another tool: `expect`, `subtasks`, `command`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.errors import InputError, suggest_name
from harness.spec.items import Table
from harness.spec.layout import Level, StageLayout
from prereg import readers
from prereg.analysis.columns import find_level_index
from prereg.study.command_arguments import (
    ITEM_PLACEHOLDERS,
    OUTPUT_DIRECTORY,
    SUBTASK,
    find_placeholders,
    find_secret_option,
    redact_directories,
)
from prereg.study.locks import Command, Expectation, StoredFile, SubtaskOptions, to_tuple

SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".ts", ".r", ".jl")
MAX_COMMAND_FILES = 10_000


def compile_expectation(spec: Mapping[str, Any], stage: StageLayout, items: Table) -> Expectation:
    """Compile one entry of `expect`, whose `where` names factors of `stage` or a subtask.

    Raises:
        InputError: The entry names an unknown factor, level or subtask, or expects nothing.
    """
    factors, where = stage.grid.factors, {}
    for name, level in spec.get("where", {}).items():
        if name in factors:
            where[name] = factors[name][find_level_index(name, factors[name], level)]
        elif name == SUBTASK:
            where[name] = _require_subtask(str(level), items)
        else:
            raise InputError(
                f'`where` takes a factor or "{SUBTASK}", got "{name}". '
                f"{suggest_name(name, [*factors, SUBTASK])}"
            )
    metadata: dict[str, Level] = {key: value for key, value in spec.items() if key != "where"}
    if not metadata:
        raise InputError("the entry has no metadata key. Add one such as `model`, or remove it.")
    if "model" in metadata:
        metadata["model"] = readers.strip_local_path(spec["model"])
    return Expectation(where, metadata)


def compile_subtask(
    name: str, spec: Mapping[str, Any], stage: StageLayout, items: Table
) -> SubtaskOptions:
    """Compile the entry `name` of `subtasks`.

    Raises:
        InputError: No item has that subtask, or the entry names an unknown measure.
    """
    _require_subtask(name, items)
    for measure in spec.get("columns", {}):
        if measure not in stage.measures:
            raise InputError(
                f'`columns` takes measures of the run, got "{measure}". '
                f"{suggest_name(measure, stage.measures)}"
            )
    if "filter" in spec and "filter" in stage.grid.factors:
        raise InputError('"filter" is both a factor and a key of this subtask. Remove one.')
    return SubtaskOptions(dict(spec.get("columns", {})), spec.get("filter"))


def compile_command(
    spec: Mapping[str, Any],
    stage: StageLayout,
    items: Table,
    study_directory: Path,
    copy_file: Callable[[str], StoredFile],
) -> Command:
    """Compile the run `spec` of the task `command`. `copy_file` hashes a file for the record.

    Raises:
        InputError: A placeholder, factor or file is unknown, or an argument is a credential.
    """
    arguments, for_each = [*map(str, spec["command"])], to_tuple(spec.get("for_each", ()))
    for name in for_each:
        if name not in stage.grid.factors:
            raise InputError(
                f'`for_each` takes factors of the run, got "{name}". '
                f"{suggest_name(name, stage.grid.factors)}"
            )
        _check_levels(name, stage.grid.factors[name])
    _check_arguments(arguments, for_each, items)
    _check_item_ids(arguments, items, to_tuple(spec["items"]["id"]))
    names = {*_iter_scripts(arguments, study_directory)}
    for name in spec.get("files", ()):
        names.update(_list_files(name, study_directory))
    if len(names) > MAX_COMMAND_FILES:
        raise InputError(f"`files` has {len(names):,} files; the limit is {MAX_COMMAND_FILES:,}.")
    files = (replace(copy_file(name), name=redact_directories(name)) for name in sorted(names))
    program = Path(arguments[0])
    dialect = {key: spec[key] for key in ("encoding", "delimiter", "decimal") if key in spec}
    readers.Dialect(**dialect)
    return Command(
        # The directory of an installed program is part of the environment, as the PATH is.
        arguments=(
            program.name if program.is_absolute() else arguments[0],
            *map(redact_directories, arguments[1:]),
        ),
        for_each=for_each,
        files=tuple(files),
        rows_at=spec.get("rows_at"),
        **dialect,
    )


def _check_levels(factor: str, levels: Sequence[Level]) -> None:
    """Refuse a credential or an absolute path in `levels`, which the record stores as written."""
    for level in map(str, levels):
        if option := find_secret_option([level]):
            raise InputError(
                f'a level of "{factor}" with "{option}" passes a credential, and the record stores '
                "levels. Pass it in an environment variable, which the record never stores."
            )
        if redact_directories(level) != level:
            raise InputError(
                f'the level "{level}" of "{factor}" has an absolute path, and the record stores '
                "levels. Use a path relative to the study directory, or move the directory into "
                f'`command`, as in "/models/{{{factor}}}".'
            )


def _check_arguments(arguments: Sequence[str], for_each: Sequence[str], items: Table) -> None:
    if option := find_secret_option(arguments):
        raise InputError(
            f'an argument with "{option}" passes a credential, and the record stores the command. '
            "Pass it in an environment variable, which the record never stores."
        )
    if any("\0" in argument for argument in arguments):
        raise InputError("an argument has a NUL character, which no program can receive.")
    placeholders = find_placeholders(arguments)
    known = [*for_each, OUTPUT_DIRECTORY, *ITEM_PLACEHOLDERS]
    for name in sorted(placeholders.difference(known)):
        raise InputError(
            f"{{{name}}} is neither a factor in `for_each` nor a built-in placeholder. "
            f"{suggest_name(name, known)} Write {{{{{name}}}}} for the literal text."
        )
    if OUTPUT_DIRECTORY not in placeholders:
        raise InputError(
            f'no argument has "{{{OUTPUT_DIRECTORY}}}", where the program must write its results. '
            "Add it, in quotes."
        )
    if placeholders & {"item_tasks", "item_ids_by_task"} and (
        SUBTASK not in items.columns.column_names
    ):
        raise InputError(
            f'{{item_tasks}} and {{item_ids_by_task}} need a column "{SUBTASK}" in {items.file}.'
        )


def _check_item_ids(arguments: Sequence[str], items: Table, id_columns: Sequence[str]) -> None:
    if "item_ids" in find_placeholders(arguments) and SUBTASK in id_columns:
        subtask_count = len(items.columns[SUBTASK].unique())
        if subtask_count > 1:
            raise InputError(
                f"{{item_ids}} does not say which of the {subtask_count} subtasks an id belongs "
                "to. Use {items} or {item_ids_by_task}."
            )


def _require_subtask(name: str, items: Table) -> str:
    if SUBTASK in items.columns.column_names:
        subtasks = readers.to_texts(items.columns[SUBTASK]).unique().drop_null().to_pylist()
        if name not in subtasks:
            raise InputError(f'no item has {SUBTASK} "{name}". {suggest_name(name, subtasks)}')
    return name


def _iter_scripts(arguments: Sequence[str], study_directory: Path) -> Iterator[str]:
    """Yield the arguments that name a script, such as `eval.py` or Inspect's `task.py@name`."""
    for argument in arguments:
        path = Path(argument.partition("@")[0])
        if path.suffix.lower() in SCRIPT_SUFFIXES and (study_directory / path).is_file():
            yield path.as_posix()


def _list_files(name: str, study_directory: Path) -> list[str]:
    """Return `name`, or the files below it if it is a directory, without hidden files or caches."""
    directory = study_directory / name
    if not directory.is_dir():
        return [Path(name).as_posix()]
    if study_directory.resolve().is_relative_to(directory.resolve()):
        raise InputError(f'`files` has "{name}", which contains the record. List its files.')
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return [
        (name / path).as_posix()
        for path in paths
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    ]
