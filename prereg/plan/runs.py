"""Compile one run: hash its files and models, split its items, and lay out its rows."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.errors import InputError, suggest_name
from harness.spec.items import RunDesign, Table
from harness.spec.layout import ITEMS, Grid, Indices, Role, StageLayout
from harness.spec.models import MAIN
from harness.task_api.task import Task
from harness.tasks import TASKS, get_builtin_task
from ledgers.canonical_json import encode_canonical_json, hash_bytes
from prereg.analysis.columns import Columns
from prereg.analysis.stopping import get_stop_reason
from prereg.plan import splits
from prereg.plan.cells import parse_selection
from prereg.plan.document import Document, KeyPath
from prereg.plan.external_runs import compile_command, compile_expectation, compile_subtask
from prereg.plan.measures import (
    add_derived_measures,
    check_derived_measure,
    check_ranges,
    check_stacks,
    parse_range,
)
from prereg.plan.references import draw_labelled_clusters
from prereg.plan.schema import COMMAND, EXTERNAL_TASKS, build_run_schema, validate_values
from prereg.plan.task_files import load_task
from prereg.plan.weights import find_local_directory, has_same_name, hash_weights, parse_weights
from prereg.readers import find_column
from prereg.readers.limits import check_in_memory_size
from prereg.study.history import History
from prereg.study.item_identity import ItemSet
from prereg.study.item_pairs import SIDES
from prereg.study.item_tables import build_design, read_table
from prereg.study.item_text import ItemText
from prereg.study.locks import DataFile, Model, Run, StopRule, StoredFile, Weights, to_tuple


@dataclass(frozen=True)
class CompiledRun:
    """A run as a lock stores it, with the objects and paths that exist only on this machine."""

    run: Run
    design: RunDesign
    task: Task | None
    directories: Mapping[KeyPath, Path]
    arguments: tuple[str, ...] = ()
    allows_chat: bool = True

    def select_items(self, role: Role) -> ItemSet:
        """Return the items that have `role`, for matching with those of another run."""
        return ItemSet(ItemText(self.design.tables[ITEMS], self.run.items), self.design.roles[role])


@dataclass
class RunCompiler:
    """Compiles the run `name` of `document`, and adds the files that it reads to `copies`.

    `earlier` is the run in the previous lock. Its hub commits stay pinned, and unless
    `hash_models` is set its hashes are reused, so that no model is needed.
    """

    document: Document
    name: str
    earlier: Run | None
    hash_models: bool
    copies: dict[str, bytes]
    directories: dict[KeyPath, Path] = field(default_factory=dict)
    history: History | None = None

    def compile(self, seed: int, pilot: bool, piloted: list[ItemSet]) -> CompiledRun:
        """Return the run for the plan's `seed`. `piloted` are the items that pilots have used.

        Raises:
            InputError: with its location in the plan, if a key or a file is invalid.
        """
        raw_spec = self.document.values["runs"][self.name]
        with self._locate_errors("task"):
            task_class, task_file = self._load_task(raw_spec["task"])
        schema = build_run_schema(task_class, raw_spec["task"] == COMMAND)
        spec = validate_values(self.document, ("runs", self.name), raw_spec, schema)
        run, tables, task = (
            self._compile_harness(spec, task_class) if task_class else self._compile_imported(spec)
        )
        run = replace(run, task_file=task_file, task=task_file.name if task_file else run.task)
        items = tables[ITEMS]

        with self._locate_errors("items"):
            pilot_indices = splits.select_pilot_items(items, spec["items"].get("pilot"), seed)
            if not pilot:
                pilot_indices = splits.find_set_aside_items(
                    items, run.items, pilot_indices, piloted, self.earlier
                )
        run = replace(run, set_aside=_get_ids(items, pilot_indices))
        with self._locate_errors():
            design = build_design(run, tables, pilot)
        with self._locate_errors("fit"):
            rule = run.settings.get("fit", {}) if len(design.roles["all"]) else {}
            fit_indices = splits.select_fit_items(Columns(run, design), rule, seed)
        run = replace(
            run,
            fit_items=None if fit_indices is None else _get_ids(items, fit_indices),
            stacks={name: tuple(parts) for name, parts in spec["stacks"].items()},
            ranges={name: parse_range(*ends) for name, ends in spec["ranges"].items()},
            stop_if=_parse_stop_rule(spec["stop_if"]) if "stop_if" in spec else None,
        )
        design = build_design(run, tables, pilot)
        with self._locate_errors("labelled"):
            run = replace(run, labelled=draw_labelled_clusters(design, spec["labelled"], seed))
        with self._locate_errors("derive"):
            run = add_derived_measures(run, spec["derive"])
        for name in run.sort_derived():
            with self._locate_errors("derive", name):
                check_derived_measure(Columns(run, design), name)
        with self._locate_errors("stacks"):
            check_stacks(Columns(run, design))
        with self._locate_errors("ranges"):
            check_ranges(Columns(run, design))
        with self._locate_errors("stop_if"):
            if len(design.roles["all"]):
                get_stop_reason(Columns(run, design))
        arguments = tuple(map(str, spec["command"])) if run.command else ()
        return CompiledRun(run, design, task, self.directories, arguments, spec.get("chat", True))

    def _compile_imported(self, spec: Any) -> tuple[Run, dict[str, Table], None]:
        file, items = self._load_table(("items",), spec["items"], {})
        grid = Grid.crossing(**spec["factors"])
        stage = StageLayout(name="results", measures=tuple(spec["measures"]), grid=grid)
        if clashes := set(file.id) & {*grid.factors, *stage.measures}:
            raise self.document.create_error(
                ("runs", self.name), f'"{min(clashes)}" is the id column.'
            )
        expect, subtasks, command = [], {}, None
        for index, entry in enumerate(spec.get("expect", ())):
            with self._locate_errors("expect", index):
                expect.append(compile_expectation(entry, stage, items))
        for name, entry in spec.get("subtasks", {}).items():
            with self._locate_errors("subtasks", name):
                subtasks[name] = compile_subtask(name, entry, stage, items)
        if spec["task"] == COMMAND:
            with self._locate_errors("command"):
                command = compile_command(
                    spec, stage, items, self.document.directory, lambda name: self._copy(name)[0]
                )
        run = Run(
            spec["task"],
            {ITEMS: file},
            (stage,),
            expect=tuple(expect),
            subtasks=subtasks,
            command=command,
        )
        return run, {ITEMS: items}, None

    def _compile_harness(
        self, spec: Any, task_class: type[Task]
    ) -> tuple[Run, dict[str, Table], Task]:
        for group, reserved in (("tables", ITEMS), ("models", MAIN)):
            if reserved in spec[group]:
                raise self.document.create_error(
                    ("runs", self.name, group), f'"{reserved}" is a reserved name. Choose another.'
                )
        files, tables = {}, {}
        files[ITEMS], tables[ITEMS] = self._load_table(("items",), spec["items"], spec["fields"])
        for name, table in spec["tables"].items():
            files[name], tables[name] = self._load_table(("tables", name), table, {})
        # The task sees its settings as they are decoded from a lock.
        settings = json.loads(
            encode_canonical_json({key: spec[key] for key in task_class.schema if key in spec})
        )
        with self._locate_errors():
            task = task_class(settings, tables)
            if aliases := _find_field_aliases(task, tables[ITEMS]):
                fields = aliases | spec["fields"]
                tables[ITEMS] = read_table(files[ITEMS], self.copies[files[ITEMS].stored], fields)
                task = task_class(settings, tables)
            stages = tuple(stage.to_layout(spec.get("batch_rows")) for stage in task.stages())
        with self._locate_errors("fields"):
            _check_fields(task, tables[ITEMS])
        models = {MAIN: spec["model"], **spec["models"]}
        with self._locate_errors():
            _check_weights(task, {name: m["kind"] for name, m in models.items()}, spec["adapters"])
        run = Run(
            task=spec["task"],
            tables=files,
            stages=stages,
            settings=settings,
            fields={name: name for name in task.fields} | spec["fields"],
            models={name: self._compile_model(name, m, spec) for name, m in models.items()},
            adapters={
                name: self._resolve_weights(("adapters", name), adapter)
                for name, adapter in spec["adapters"].items()
            },
            after=tuple(task.get_earlier_runs()),
            cross_fitted=task.is_cross_fitted(),
        )
        return run, tables, task

    def _load_task(self, name: str) -> tuple[type[Task] | None, StoredFile | None]:
        if name.endswith(".py"):
            file, content = self._copy(name)
            return load_task(file, content), file
        if name not in EXTERNAL_TASKS and name not in TASKS:
            raise InputError(
                f'"{name}" is neither a built-in task nor a .py file. '
                f"{suggest_name(name, [*EXTERNAL_TASKS, *TASKS])}"
            )
        return None if name in EXTERNAL_TASKS else get_builtin_task(name), None

    def _load_table(
        self, key_path: KeyPath, spec: Any, fields: dict[str, str]
    ) -> tuple[DataFile, Table]:
        with self._locate_errors(*key_path):
            stored_file, content = self._copy(spec["path"])
            file = DataFile(
                name=stored_file.name,
                sha256=stored_file.sha256,
                id=to_tuple(spec["id"]),
                cluster=to_tuple(spec.get("cluster", SIDES if "sources" in spec else ())),
                content=tuple(spec["content"]) if "content" in spec else None,
                encoding=spec["encoding"],
                delimiter=spec.get("delimiter"),
                decimal=spec["decimal"],
                sources=spec.get("sources"),
                rows_at=spec.get("rows_at"),
            )
            return file, read_table(file, content, fields)

    def _copy(self, name: str) -> tuple[StoredFile, bytes]:
        path = self.document.directory / Path(name).expanduser()
        if not path.is_file():
            raise InputError(f"there is no file {name}. Paths start at the study's directory.")
        check_in_memory_size(path.stat().st_size, name)
        content = path.read_bytes()
        if self.history:
            content = self.history.restore_line_endings(path.name, content)
        file = StoredFile(path.name, hash_bytes(content))
        self.copies[file.stored] = content
        return file, content

    def _compile_model(self, name: str, spec: Any, run_spec: Any) -> Model:
        key_path, chat = ("models", name), run_spec.get("chat")
        weights = self._resolve_weights(key_path, spec)
        with self._locate_errors(*((MAIN,) if name == MAIN else key_path)):
            if chat and name == MAIN and weights.files and not weights.chat_template:
                raise InputError("the model has no chat template. Set `chat: false`.")
            try:
                date = datetime.date.fromisoformat(spec["date"])
            except ValueError as error:
                raise InputError(f"{spec['date']} is not a valid date: {error}.") from None
        chat = weights.chat_template and chat is not False and spec["kind"] == "causal"
        return Model(
            weights, spec["kind"], spec["dtype"], chat, date, run_spec.get("template_options", {})
        )

    def _resolve_weights(self, key_path: KeyPath, spec: Any) -> Weights:
        weights = parse_weights(self.document.directory, spec)
        locked = get_locked_weights(self.earlier).get(key_path) if self.earlier else None
        weights = locked if locked and has_same_name(locked, weights) else weights
        if directory := find_local_directory(self.document.directory, spec["name"]):
            self.directories[key_path] = directory
        if self.hash_models:
            with self._locate_errors(*((MAIN,) if key_path == ("models", MAIN) else key_path)):
                weights, self.directories[key_path] = hash_weights(weights, directory)
        return weights

    def _locate_errors(self, *key_path: str | int) -> Any:
        return self.document.locate_errors("runs", self.name, *key_path)


def get_locked_weights(run: Run) -> dict[KeyPath, Weights]:
    """Return the weights of each model and adapter of `run`, by their key in the plan."""
    models: dict[KeyPath, Weights] = {
        ("models", n): model.weights for n, model in run.models.items()
    }
    return models | {("adapters", name): weights for name, weights in run.adapters.items()}


def _get_ids(table: Table, items: Indices) -> tuple[str, ...]:
    return tuple(table.ids.take(items).to_pylist())


def _parse_stop_rule(spec: Any) -> StopRule:
    where, for_each = parse_selection(spec["where"]), to_tuple(spec["for_each"])
    return StopRule(spec["measure"], where, for_each, float(spec["above"]))


def _find_field_aliases(task: Task, items: Table) -> dict[str, str]:
    """Return the fields of `task` that `items` has only in another letter case or nested."""
    return {
        name: name
        for name in task.fields
        if name not in (*items.fields, *items.columns.column_names)
        and find_column(items.columns, name) is not None
    }


def _check_fields(task: Task, items: Table) -> None:
    for name in items.fields:
        if name not in task.fields:
            raise InputError(f'the task reads no field "{name}". {suggest_name(name, task.fields)}')
    for name in task.fields:
        if name not in items.fields and name not in items.columns.column_names:
            raise InputError(
                f'{items.file} has no column "{name}". Add it, or name its column with '
                f"`fields: {{{name}: COLUMN}}`."
            )
        if items.columns[items.fields.get(name, name)].null_count:
            next(item for item in items.items if item[name] is None).text(name)


def _check_weights(task: Task, kinds: Mapping[str, str], adapters: Mapping[str, Any]) -> None:
    for name, kind in task.models.items():
        if kinds.get(name) != kind:
            raise InputError(f"the task needs `models: {{{name}: {{name: ..., kind: {kind}}}}}`.")
    if adapters and task.trains_adapters:
        raise InputError("its adapters are trained in this study. Remove that, or `adapters`.")
    for name in task.adapters:
        if name not in adapters:
            raise InputError(f'the task needs the adapter "{name}". Add it under `adapters`.')
