"""`init`: start a study from a template, or from existing results."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable
from os import PathLike
from pathlib import Path

from harness.errors import InputError, suggest_name
from prereg.plan.document import PLAN
lazy from prereg.importers.plan_inference import infer_plan
lazy from prereg.importers.results_files import list_results_files
lazy from prereg.readers import Dialect, RowSource, open_rows


@dataclass(frozen=True)
class InitResult:
    """The paths of the `files` that were written."""

    files: list[str]


def init(
    study: str | PathLike[str] = ".",
    *,
    template: str | None = None,
    from_file: str | PathLike[str] | None = None,
    models: Sequence[str] = (),
    encoding: str = "utf-8",
    delimiter: str | None = None,
    decimal: str = ".",
    rows_at: str | None = None,
) -> InitResult:
    """Write a commented, runnable plan with its data. No file is overwritten.

    Args:
        study: The directory to write to, which is created if necessary.
        template: The name of an example, by default `compare`.
        from_file: A results file or a directory of logs, to draft the plan from instead.
        models: The models for which the draft runs the tool of those logs, with the baselines
            first. Without them, the draft imports its results.
        encoding: The encoding of text files.
        delimiter: The delimiter of CSV files, if their header does not determine it.
        decimal: The decimal mark of CSV files.
        rows_at: The dotted path of the rows in JSON files.

    Raises:
        InputError: A file exists already, or no plan can be drafted from `from_file`.
    """
    directory = Path(study)
    if from_file is None:
        if models:
            raise InputError("--model needs --from, with the logs whose evaluation it repeats.")
        return write_new_files(directory, read_template_files(template or "compare"))
    if template:
        raise InputError("--template and --from exclude each other. Give one of them.")
    if isinstance(models, str) or len(models) == 1 or len(set(models)) < len(models):
        raise InputError(f"--model takes two or more different models, got {models!r}.")
    path, dialect = Path(from_file), Dialect(encoding, delimiter, decimal, rows_at)
    draft = infer_plan(_open_sources(path, dialect), path.is_dir(), models)
    # The command runs in the study directory, so its task files are copied there.
    copies = {
        file.as_posix(): file.read_bytes()
        for file in draft.command_files
        if not (directory / file).is_file() or (directory / file).read_bytes() != file.read_bytes()
    }
    if names := copies.keys() & draft.contents.keys():
        raise InputError(f"The task reads {min(names)}, which the draft also writes. Rename it.")
    return write_new_files(directory, draft.contents | copies)


def read_template_files(name: str) -> dict[str, bytes]:
    """Return the plan of the template `name`, the data files that it names, and its own files.

    Raises:
        InputError: There is no such template.
    """
    root = files("prereg") / "templates"
    plans = {f.name.removesuffix(".yaml"): f for f in root.iterdir() if f.name.endswith(".yaml")}
    if name not in plans:
        raise InputError(f'There is no template "{name}". {suggest_name(name, sorted(plans))}')
    plan = plans[name].read_bytes()
    words = set(re.findall(r"[\w.-]+", plan.decode()))
    data = {f.name: f.read_bytes() for f in (root / "data").iterdir() if f.name in words}
    return {PLAN: plan, **data, **dict(_iter_files(root / name))}


def write_new_files(study: Path, contents: Mapping[str, bytes]) -> InitResult:
    """Write `contents`, by relative path, below `study`.

    Raises:
        InputError: One of the files exists. Nothing is written then.
    """
    for name in contents:
        if (study / name).exists():
            raise InputError(f"{study / name} exists already. Name a new directory.")
    for name, content in contents.items():
        (study / name).parent.mkdir(parents=True, exist_ok=True)
        (study / name).write_bytes(content)
    return InitResult(sorted(str(study / name) for name in contents))


def _open_sources(path: Path, dialect: Dialect) -> list[RowSource]:
    if not path.is_dir():
        return [open_rows(path, dialect)]
    results_files = list_results_files(path, {})
    if not results_files:
        raise InputError(f"{path} has no log or table below it. lm-eval needs --log_samples.")
    return [open_rows(file.source, dialect, file.name) for file in results_files]


def _iter_files(directory: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for child in directory.iterdir() if directory.is_dir() else ():
        if child.is_file():
            yield prefix + child.name, child.read_bytes()
        elif child.name != "__pycache__":
            yield from _iter_files(child, f"{prefix}{child.name}/")
