"""Inspect's logs, as JSON and as `.eval` archives. Only a finished evaluation is read."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

from harness.errors import InputError
from ledgers.canonical_json import hash_bytes
from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, parse_json, prefix_keys, wrap_objects
from prereg.readers.log_metadata import LogMetadata
from prereg.readers.logs.inspect_scores import apply_reducers, flatten_score, get_reducers
from prereg.readers.logs.validation import create_incomplete_error, parse_earliest_time
from prereg.readers.rows import RowSource
from prereg.readers.zip_reader import ZipReader

_LATEST_VERSION = 2
_ATTACHMENT_PREFIX = "attachment://"
_TIME_KEYS = ("total_time", "working_time")
_USAGE_KEYS = ("input_tokens", "output_tokens", "reasoning_tokens", "total_tokens", "total_cost")
_FEWSHOT_ARGUMENTS = ("num_fewshot", "fewshot", "few_shot")


def matches_file(file: InputFile) -> bool:
    """Return whether `file` is an `.eval` archive or a JSON log."""
    return file.path.suffix.lower() == ".eval" or file.has_keys("eval", "status")


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each sample `id` and `epoch`, with a column for each scorer.

    The scores of a sample that ended in an error are null.

    Raises:
        InputError: The evaluation did not finish, or samples are absent, invalid or all unscored.
    """
    if file.document is not None:
        return _read_log(file.document, file.document.get("samples") or (), file)
    archive = ZipReader(file.path, file.name)

    def read_member(member: str) -> Any:
        return parse_json(archive.read(member).decode(), f"{file.name}, {member}")

    if "header.json" in archive.members:
        header = read_member("header.json")
    elif file.allows_incomplete:
        header = read_member("_journal/start.json")
    else:
        cause = "it has no header.json, which Inspect writes when it finishes"
        raise create_incomplete_error(file.name, cause)
    if "reductions.json" in archive.members:
        header["reductions"] = read_member("reductions.json")
    members = [name for name in archive.members if name.startswith("samples/")]
    samples = (read_member(name) for name in members if name.endswith(".json"))
    return _read_log(header, samples, file)


def _read_log(header: JsonObject, samples: Iterable[JsonObject], file: InputFile) -> RowSource:
    name = file.name
    _check_header(header, file)
    rows: list[JsonObject] = []
    labels, invalid_labels = [], []
    score_columns: dict[str, None] = {}
    reasons: dict[str, None] = {}
    questions: dict[str, str] = {}
    start_times = [header["eval"]["created"], header.get("stats", {}).get("started_at")]
    for sample in samples:
        scores = _get_scores(sample, header)
        score_columns |= dict.fromkeys(scores)
        rows.append(_build_row(sample, scores, header["eval"], name))
        labels.append(
            _format_label(sample) + (", which ended in an error" if sample.get("error") else "")
        )
        questions[str(sample["id"])] = hash_bytes(ascii(_get_input_parts(sample)).encode())
        start_times.append(sample.get("started_at"))  # A retry reuses samples of an earlier log.
        reasons |= dict.fromkeys(_get_predating_reasons(sample))
        if sample.get("invalidation"):
            invalid_labels.append(_format_label(sample))
    if invalid_labels:
        raise create_incomplete_error(name, "these samples are marked invalid", invalid_labels)
    if not file.allows_incomplete:
        _check_all_present(header, rows, name)
    if not score_columns:
        raise create_incomplete_error(name, "its samples have no scores")
    measures, notes, errors = apply_reducers(header, rows, list(score_columns))
    return replace(
        wrap_objects(rows, name, lambda index: f"{name}, sample {labels[index]}"),
        kind="inspect",
        id_column="id",
        implicit_factors=("epoch",),
        measures=tuple(measures),
        metadata=_build_metadata(header),
        began=min(parse_earliest_time(time) for time in start_times if time),
        predating_reasons=tuple(reasons),
        reducers=get_reducers(header),
        questions=questions,
        notes=notes,
        header=header["eval"],
    ).refuse_columns(errors)


def _check_header(header: JsonObject, file: InputFile) -> None:
    if header["version"] > _LATEST_VERSION:
        raise InputError(
            f"{file.name} has version {header['version']} of Inspect's format; the latest "
            f"supported is {_LATEST_VERSION}. Upgrade prereg-audit, or export the scores as CSV."
        )
    if not file.allows_incomplete and header["status"] != "success":
        raise create_incomplete_error(file.name, f'its status is "{header["status"]}"')


def _check_all_present(header: JsonObject, rows: list[JsonObject], name: str) -> None:
    if not rows:
        raise create_incomplete_error(name, "it holds no samples, as after --no-log-samples")
    present = {(row["id"], row["epoch"]) for row in rows}
    epochs = range(1, (header["eval"].get("config", {}).get("epochs") or 1) + 1)
    ids = header["eval"].get("dataset", {}).get("sample_ids")
    missing_labels = (
        _format_label({"id": sample_id, "epoch": epoch})
        for sample_id in ids or dict.fromkeys(row["id"] for row in rows)
        for epoch in epochs
        if (sample_id, epoch) not in present
    )
    if first_label := next(missing_labels, None):
        labels = chain([first_label], missing_labels)
        raise create_incomplete_error(name, "it lacks these samples", labels)
    sample_count = (header.get("results") or {}).get("total_samples", 0)
    if len(present) < sample_count:
        cause = f"it counts {sample_count} samples and holds {len(present)}"
        raise create_incomplete_error(name, cause)


def _get_scores(sample: JsonObject, header: JsonObject) -> JsonObject:
    if sample.get("error") and not header["eval"].get("config", {}).get("score_on_error"):
        return {}
    scores: JsonObject = {}
    for scorer, score in (sample.get("scores") or {}).items():
        scores |= flatten_score(scorer, _resolve_attachments(score["value"], sample))
    return scores


def _build_row(sample: JsonObject, scores: JsonObject, spec: JsonObject, name: str) -> JsonObject:
    keys = {"id": sample["id"], "epoch": sample["epoch"]}
    metadata = prefix_keys("metadata", _resolve_attachments(sample.get("metadata"), sample))
    if duplicates := scores.keys() & {*keys, *metadata}:
        raise InputError(f'{name}: the scorer "{min(duplicates)}" has the name of another column.')
    # The usage of other models, such as a grader, is not part of the evaluated model's.
    usage = (sample.get("model_usage") or {}).get(spec.get("model"), {})
    target = _resolve_attachments(sample.get("target"), sample)
    optional = {
        **{key: sample.get(key) for key in _TIME_KEYS},
        **{key: usage.get(key) for key in _USAGE_KEYS},
        "task": spec.get("task"),
        "question": _get_question(sample) or None,
        "choices": _resolve_attachments(sample.get("choices"), sample) or None,
        "target": ("\n".join(target) if isinstance(target, list) else target) or None,
    }
    present = {key: value for key, value in optional.items() if value is not None}
    return keys | scores | {key: present[key] for key in present if key not in scores} | metadata


def _get_input_parts(sample: JsonObject) -> list[Any]:
    """Return the content of each input message. Message ids differ between runs."""
    messages = sample.get("input")
    parts = (
        [message.get("content") for message in messages]
        if isinstance(messages, list)
        else [messages]
    )
    return [_resolve_attachments(part, sample) for part in parts]


def _get_question(sample: JsonObject) -> str:
    """Return the input's text, without system messages, which are part of the prompt template."""
    messages = _resolve_attachments(sample.get("input"), sample)
    if not isinstance(messages, list):
        return str(messages or "")
    texts = []
    for content in (
        message.get("content") for message in messages if message.get("role") != "system"
    ):
        texts += [part.get("text") for part in content] if isinstance(content, list) else [content]
    return "\n".join(filter(None, texts))


def _get_predating_reasons(sample: JsonObject) -> list[str]:
    reasons = []
    if any(score.get("history") for score in (sample.get("scores") or {}).values()):
        reasons.append("its scores were edited after the evaluation")
    if any(event.get("cache") == "read" for event in sample.get("events") or ()):
        reasons.append("it has responses from Inspect's cache, which may be from an earlier run")
    return reasons


def _build_metadata(header: JsonObject) -> LogMetadata:
    spec = header["eval"]
    config = (spec.get("model_generate_config") or {}) | (
        header.get("plan", {}).get("config") or {}
    )
    model_arguments, task_arguments = spec.get("model_args") or {}, spec.get("task_args") or {}
    model = spec.get("model")
    if model and model.endswith("/local") and "model_path" in model_arguments:
        model = model.removesuffix("local") + model_arguments["model_path"]
    return LogMetadata(
        model=model,
        revision=model_arguments.get("revision"),
        task=spec.get("task"),
        num_fewshot=next(
            (task_arguments[key] for key in _FEWSHOT_ARGUMENTS if key in task_arguments), None
        ),
        temperature=config.get("temperature"),
        max_tokens=config.get("max_tokens"),
        seed=config.get("seed"),
    )


def _resolve_attachments(value: Any, sample: JsonObject) -> Any:
    """Replace each reference in `value` with the attachment of `sample` that it names."""
    if isinstance(value, str) and value.startswith(_ATTACHMENT_PREFIX):
        return sample["attachments"][value.removeprefix(_ATTACHMENT_PREFIX)]
    if isinstance(value, list):
        return [_resolve_attachments(element, sample) for element in value]
    if isinstance(value, dict):
        return {key: _resolve_attachments(member, sample) for key, member in value.items()}
    return value


def _format_label(sample: JsonObject) -> str:
    return f"{sample['id']} (epoch {sample['epoch']})"
