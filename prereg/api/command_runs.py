"""Execute a run of the task `command`, and seal what its program writes.

Each invocation has two journal entries. `invoke` is written before the program starts, and
`output` stores every value that it wrote, however it ended. The sealed rows are the first value
of each row and measure, so a retry fills in what is missing and replaces nothing.
"""

import secrets
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from harness.errors import InputError
from harness.spec.items import RunDesign
from harness.spec.layout import ITEMS, Indices, Level
from ledgers.attempts import Attempt
from ledgers.canonical_json import decode_json, encode_canonical_json, hash_file
from ledgers.errors import RecordError
from ledgers.journal import Cause, Entry, Event
from ledgers.paths import get_attempt_directory
from ledgers.writer import Writer
from prereg.api.attempts import AttemptSummary, build_manifest_file
from prereg.api.import_results import has_seen_results, summarize_imported_attempt
from prereg.api.lock import add_lock
from prereg.api.progress import print_stderr
from prereg.importers.child_process import find_program, run_child, wait_for_child
from prereg.importers.command_io import (
    CommandOutput,
    detach_partial_rows,
    read_output_directory,
    write_item_files,
)
from prereg.importers.expectations import format_levels
from prereg.importers.grid import GridImporter, HeldOutItemError, Mask
from prereg.importers.ledger_parts import (
    Values,
    find_missing_rows,
    list_invocation_entries,
    merge_outputs,
    serialize_output,
    serialize_parts,
    split_rows,
)
from prereg.plan.compiler import CompiledPlan
from prereg.study.command_arguments import (
    ITEM_PLACEHOLDERS,
    MAX_ARGUMENT_BYTES,
    OUTPUT_DIRECTORY,
    expand_placeholders,
    find_placeholders,
)
from prereg.study.history import History
from prereg.study.locks import Command

OUTPUTS_DIRECTORY = "outputs"


@dataclass(frozen=True)
class Invocation:
    """The file of an `invoke` entry. `directory` is relative to the study, and was new."""

    command: tuple[str, ...]
    levels: dict[str, Level]
    item_count: int
    directory: str


class CommandJob:
    """Starts or resumes an attempt at the command run `name` of `plan`."""

    def __init__(self, history: History, plan: CompiledPlan, name: str, writer: Writer) -> None:
        self.history, self.plan, self.name, self.writer = history, plan, name, writer
        self.record, self.study_directory = history.record, writer.root.absolute().parent
        self.design: RunDesign = plan.runs[name].design
        command = plan.lock.runs[name].command
        assert command is not None
        self.command: Command = command
        self.attempt: Attempt | None = None
        self._file_digests = self._hash_files()

    def execute(self, resumed: Attempt | None, replace: str | None) -> AttemptSummary:
        """Invoke the program for each combination of levels that is unfinished, and seal.

        Raises:
            InputError: The program is absent or fails, or its results do not match the lock.
            RecordError: The output directory of an interrupted invocation was deleted.
        """
        self.attempt = resumed
        self._check_pilot_items()
        if resumed and (last := self._list_entries()[-1]).event.kind == "invoke":
            self._recover_output(last)
        for levels in self._iter_levels():
            if len(item_indices := self._find_unfinished_items(levels)):
                self._invoke(levels, item_indices, None if self.attempt else replace)
        attempt, values = self._get_attempt(), self._merge_outputs()
        self.writer.commit(
            Event("seal", attempt=attempt.number, spans=split_rows(self.design)),
            serialize_parts(self.design, attempt.directory, values),
            lambda parts: build_manifest_file(
                attempt.directory, attempt.lock, {**attempt.files, **parts}
            ),
        )
        self.history.load_new_entries()
        return summarize_imported_attempt(self.history, attempt, values)

    def _check_pilot_items(self) -> None:
        placeholders = find_placeholders(self.command.arguments) - {"item_tasks"}
        if self.plan.lock.purpose == "pilot" and placeholders.isdisjoint(ITEM_PLACEHOLDERS):
            raise InputError(
                f'The command of the run "{self.name}" is not told which items to score, so a '
                "pilot would score the held-out ones. Pass it {items}, {item_ids} or "
                "{item_ids_by_task}."
            )

    def _iter_levels(self) -> Iterator[dict[str, Level]]:
        factors = self.plan.lock.runs[self.name].stages[0].grid.factors
        for combination in product(*(factors[name] for name in self.command.for_each)):
            yield dict(zip(self.command.for_each, combination, strict=True))

    def _find_unfinished_items(self, levels: Mapping[str, Level]) -> Indices:
        """Return the items that lack a value at `levels`, unless an invocation succeeded there."""
        outputs = (entry.event for entry in self._list_entries() if entry.event.kind == "output")
        if any(event.levels == levels and event.cause is None for event in outputs):
            return np.empty(0, dtype=np.int64)
        item_indices = self.design.roles["all"]
        if self.attempt is None:
            return item_indices
        is_missing = find_missing_rows(self._merge_outputs().values())
        is_missing &= _select_rows(self._create_importer(), levels)
        return item_indices[is_missing.reshape(len(item_indices), -1).any(axis=1)]

    def _invoke(self, levels: dict[str, Level], item_indices: Indices, reason: str | None) -> None:
        if changed := self._file_digests.items() - self._hash_files().items():
            raise RecordError(
                f"{min(changed)[0]} has changed since this run began. Restore it to resume, or "
                "record the change with `prereg amend --reason TEXT`."
            )
        number = self.attempt.number if self.attempt else len(self.record.attempts) + 1
        attempt_directory = get_attempt_directory(number, self.name)
        # No file can be put in the directory beforehand, since its name is random.
        name = f"{len(self.record.entries):06d}-{secrets.token_hex(4)}"
        relative_path = f"{OUTPUTS_DIRECTORY}/{Path(attempt_directory).name}/{name}"
        invocation = Invocation(self.command.arguments, levels, len(item_indices), relative_path)
        arguments = self._prepare_arguments(invocation, item_indices)

        lock_digest = self.plan.digest
        if self.plan.lock.purpose != "pilot":
            lock_digest = self.history.current.digest
        elif lock_digest not in self.history.by_digest:
            add_lock(self.writer, self.history, self.plan, "pilot")
        event = Event(
            "invoke", lock_digest, attempt=number, run=self.name, reason=reason, levels=levels
        )
        path = f"{attempt_directory}/invoke-{len(self.record.entries):06d}.json"
        self.writer.commit(event, [(path, encode_canonical_json(invocation))])
        self.history.load_new_entries()
        self.attempt = self.record.attempts[number - 1]

        print_stderr(f'Starting for the run "{self.name}": {shlex.join(arguments)[:2000]}')
        try:
            status = run_child(arguments, self.study_directory, self._get_directory(invocation))
        except BaseException:
            self._store_output(invocation, None)
            raise
        if failure := self._store_output(invocation, status):
            scope = f" for {format_levels(levels)}" if levels else ""
            raise InputError(
                f'The command of the run "{self.name}"{scope} {failure} Its files are in '
                f"{invocation.directory}. Run it again to resume: the results that the record has "
                "are kept."
            )

    def _prepare_arguments(self, invocation: Invocation, item_indices: Indices) -> list[str]:
        """Find the program and write its inputs, so that neither fails after the journal entry."""
        templates, directory = self.plan.runs[self.name].arguments, self._get_directory(invocation)
        values = {name: str(level) for name, level in invocation.levels.items()}
        values[OUTPUT_DIRECTORY] = str(directory / "results")
        if find_placeholders(templates[:1]) - invocation.levels.keys():
            raise InputError(f'The command starts with "{templates[0]}". Start it with a program.')
        program = find_program(expand_placeholders(templates[:1], values)[0], self.study_directory)
        Path(values[OUTPUT_DIRECTORY]).mkdir(parents=True)
        if find_placeholders(templates).intersection(ITEM_PLACEHOLDERS):
            table, file = self.design.tables[ITEMS], self.plan.lock.runs[self.name].items
            values = write_item_files(directory, table, file, item_indices) | values
        arguments = [program, *expand_placeholders(templates[1:], values)]
        if (size := max(len(argument.encode()) for argument in arguments)) > MAX_ARGUMENT_BYTES:
            raise InputError(
                f"An argument of the command has {size:,} bytes; the limit is "
                f"{MAX_ARGUMENT_BYTES:,}. Pass the items as a file, with {{items}}."
            )
        return arguments

    def _recover_output(self, entry: Entry) -> None:
        """Store what the invocation of `entry` wrote, after prereg itself was killed."""
        path = next(iter(entry.files))
        invocation = decode_json(self.record.read(path), Invocation, path)
        directory = self._get_directory(invocation)
        if not (directory / "results").is_dir():
            raise RecordError(
                f"{invocation.directory} is missing. It holds the results of an interrupted "
                "command, which a retry may not replace. Restore it, or start an exploratory "
                f"attempt with `--run {self.name} --replace REASON`."
            )
        wait_for_child(directory, lambda: print_stderr("Waiting for the last command to exit."))
        self._store_output(invocation, None)

    def _store_output(self, invocation: Invocation, status: int | None) -> str | None:
        """Journal the results of `invocation`, whose exit `status` is None after an interruption.

        Returns why the invocation failed, as a predicate, or None.
        """
        importer, directory = self._create_importer(), self._get_directory(invocation) / "results"
        if status != 0:
            detach_partial_rows(directory, self.command)
        cause: Cause = "interrupted" if status is None else "failed"
        if status and status > 0 and not any(path.is_file() for path in directory.rglob("*")):
            cause = "no_output"
        needs_fingerprints = has_seen_results(self.history, self.plan)
        try:
            output = read_output_directory(
                importer, self.command, directory, invocation.levels, needs_fingerprints
            )
            failure = self._describe_failure(importer, output, invocation.levels, status)
            reason = "its results are incomplete" if failure and status == 0 else None
        except InputError as error:
            importer, output = self._create_importer(), CommandOutput()
            cause, reason = "rejected", "its results do not match the lock"
            failure = f"wrote results that do not match the lock, so none was imported. {error}"
            if isinstance(error, HeldOutItemError):
                cause = "held_out_items"
                failure += (
                    " All items of its file now count as seen, so gates on them are exploratory."
                )
            elif not importer.is_pilot:
                failure += " A retry would replace them, so a pass after it is exploratory."
        attempt = self._get_attempt()
        event = Event(
            "output",
            attempt=attempt.number,
            sources=tuple(output.sources),
            cause=cause if failure else None,
            reason=reason,
            levels=invocation.levels,
            exit_status=status,
        )
        path = f"{attempt.directory}/output-{len(self.record.entries):06d}.parquet"
        self.writer.commit(event, [(path, serialize_output(importer.values))])
        for note in dict.fromkeys(output.notes):
            print_stderr(f"note: {note}")
        return failure

    def _describe_failure(
        self,
        importer: GridImporter,
        output: CommandOutput,
        levels: Mapping[str, Level],
        status: int | None,
    ) -> str | None:
        """Return a predicate, unless `status` is 0 and no required value is missing."""
        if status is None:
            return "was interrupted."
        if status:
            return f"exited with status {status}." if status > 0 else f"got signal {-status}."
        merged = {
            measure: np.where(np.isnan(values), importer.values[measure], values)
            for measure, values in self._merge_outputs().items()
        }
        is_selected = _select_rows(importer, levels)
        is_missing = find_missing_rows(merged.values()) & is_selected
        required = [merged[name] for name in merged.keys() - importer.optional_measures]
        # A missing policy covers absent values, but not an unreadable file or an empty directory.
        is_covered = not (required and (find_missing_rows(required) & is_selected).any())
        is_covered &= not output.problems and bool((is_selected & ~is_missing).any())
        if is_covered or not is_missing.any():
            return None
        causes = output.problems[:3]
        if not (causes or output.sources):
            causes = ["It wrote no results file.", *output.skipped[:3]]
        return " ".join(
            [f"exited with status 0, but {importer.describe_missing(is_missing)}.", *causes]
        )

    def _hash_files(self) -> dict[str, str]:
        """Hash the command's files, which can be edited while an earlier invocation runs."""
        paths = {file.name: self.study_directory / file.name for file in self.command.files}
        return {name: hash_file(path) for name, path in paths.items() if path.is_file()}

    def _create_importer(self) -> GridImporter:
        return GridImporter(self.plan.lock, self.name, self.design, keeps_incomplete=True)

    def _get_attempt(self) -> Attempt:
        if self.attempt is None:
            raise InputError(f'The run "{self.name}" has no item to score. Add held-out items.')
        return self.attempt

    def _get_directory(self, invocation: Invocation) -> Path:
        path = Path(invocation.directory)
        if path.parts[:1] != (OUTPUTS_DIRECTORY,) or ".." in path.parts:
            raise RecordError(f"The journal names {path}, expected a path in {OUTPUTS_DIRECTORY}/.")
        return self.study_directory / path

    def _list_entries(self) -> list[Entry]:
        return list_invocation_entries(self.record, self.attempt) if self.attempt else []

    def _merge_outputs(self) -> Values:
        return merge_outputs(self.record, self._get_attempt(), self.design)


def _select_rows(importer: GridImporter, levels: Mapping[str, Level]) -> Mask:
    return np.tile(importer.select_conditions(levels), len(importer.item_indices))
