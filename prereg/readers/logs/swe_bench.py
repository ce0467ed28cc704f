"""The run report of SWE-bench's harness. It names no model and no start, so it is a table."""

from dataclasses import replace

from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import wrap_objects
from prereg.readers.logs.validation import describe_mismatch, format_edit_error
from prereg.readers.rows import RowSource, build_locator

_OUTCOMES = ("empty_patch", "error", "unresolved", "resolved")


def matches_file(file: InputFile) -> bool:
    """Return whether `file` is a run report."""
    return file.has_keys("resolved_instances", "resolved_ids", "unresolved_ids")


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each submitted `instance_id`, with the measure `resolved`.

    As in SWE-bench, an empty patch or an error is unresolved. An instance with no prediction has
    no row, so the plan's `missing` policy decides whether it counts.
    """
    report = file.document
    outcomes = {
        instance_id: outcome
        for outcome in _OUTCOMES
        for instance_id in report.get(f"{outcome}_ids", ())
    }
    rows = [
        {"instance_id": instance_id, "resolved": outcomes[instance_id] == "resolved"}
        for instance_id in sorted(outcomes)
    ]
    locate = build_locator(f"{file.name}, instance", sorted(outcomes))
    source = replace(
        wrap_objects(rows, file.name, locate), id_column="instance_id", measures=("resolved",)
    )
    share = len(set(report["resolved_ids"])) / len(rows)
    if mismatch := describe_mismatch(share, report["resolved_instances"] / len(rows)):
        return source.refuse_columns({"resolved": format_edit_error(mismatch)})
    return source
