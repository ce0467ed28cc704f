import json
import math
import statistics
import struct
import zlib
from collections import defaultdict
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from harness.errors import InputError
from prereg.readers import open_rows

HEADER = {
    "version": 2,
    "status": "success",
    "eval": {
        "created": "2026-03-02T15:00:00-05:00",
        "dataset": {"sample_ids": ["007", 7]},
        "config": {"epochs": 2},
    },
    "results": {"total_samples": 4},
}
GRID = [("007", 1), (7, 1), ("007", 2), (7, 2)]
EXPECTED = [("007", "1", 1), ("7", "1", 0), ("007", "2", 0.5), ("7", "2", 0)]


def build_samples(values="CIPN", **last_fields):
    rows = [
        {"id": sample_id, "epoch": epoch, "scores": {"match": {"value": value}}}
        for (sample_id, epoch), value in zip(GRID, values, strict=False)
    ]
    return [*rows[:-1], rows[-1] | last_fields]


def compress_in_two_frames(data):
    return b"".join(pa.compress(half, "zstd", asbytes=True) for half in (data[:9], data[9:]))


COMPRESSORS = {
    0: bytes,
    8: lambda data: zlib.compress(data, wbits=-15),
    93: compress_in_two_frames,
    12: bytes,
}


def build_archive(rows, method=8, header=HEADER, get_size=len):
    """Build the ZIP directly, since zipfile writes one Zstandard frame and only true sizes."""
    members = [(f"samples/{row['id']}_epoch_{row['epoch']}.json", row) for row in rows]
    members += [("header.json", header)] if header else []
    body = directory = b""
    for name, content in members:
        data = json.dumps(content).encode()
        compressed = COMPRESSORS[method](data)
        sizes = (zlib.crc32(data), len(compressed), get_size(data), len(name))
        fields = struct.pack("<3H4x3IH2x", 63, 0, method, *sizes)
        directory += b"PK\1\2?\0" + fields + struct.pack("<10xI", len(body)) + name.encode()
        body += b"PK\3\4" + fields + name.encode() + compressed
    end = struct.pack("<4x2H2I2x", len(members), len(members), len(directory), len(body))
    return body + directory + b"PK\5\6" + end


@pytest.fixture
def write_log(write_file):
    return lambda rows, **header: write_file(
        "log.json", json.dumps(HEADER | header | {"samples": rows})
    )


def test_grades_are_numbers_and_the_epoch_is_a_factor(write_log, read_results):
    path = write_log(build_samples())
    rows = open_rows(path)
    assert (rows.kind, rows.id_column, rows.implicit_factors) == ("inspect", "id", ("epoch",))
    assert rows.began == datetime(2026, 3, 2, 20, tzinfo=UTC)
    assert read_results(path, "id", "epoch", "match") == EXPECTED


def test_a_reused_sample_dates_the_log(write_log):
    rows = open_rows(write_log(build_samples(started_at="2026-03-01T15:00:00")))
    assert rows.began == datetime(2026, 3, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize("method", [0, 8, 93])
def test_archives(write_file, read_results, method):
    superseded = build_samples(error={"message": "retried"})[-1]
    path = write_file("log.eval", build_archive([superseded, *build_samples()], method))
    assert sorted(read_results(path, "id", "epoch", "match")) == sorted(EXPECTED)


def test_object_text_and_nan_scores(write_log, read_results):
    path = write_log(build_samples([{"a": value} for value in ("Yes", False, "0.25", "C")]))
    assert read_results(path, "match.a") == [(1,), (0,), (0.25,), (1,)]
    with pytest.raises(InputError, match=r'sample 7 \(epoch 2\): "match" is "B", which is not'):
        read_results(write_log(build_samples("CCCB")), "match")
    with pytest.raises(InputError, match="missing policy"):
        read_results(write_log(build_samples([1, 1, 1, float("nan")])), "match")


def test_attachments_are_resolved(write_log, read_results):
    rows = build_samples(
        [*"III", "attachment://a"],
        metadata={"topic": "attachment://b"},
        attachments={"a": "C", "b": "birds"},
    )
    assert read_results(write_log(rows), "metadata.topic", "match")[-1] == ("birds", 1)


def test_an_errored_sample_has_a_missing_score(write_log, read_results):
    rows = build_samples("CIPC", error={"message": "429"})
    assert math.isnan(read_results(write_log(rows), "match", allow_missing=True)[-1][0])
    with pytest.raises(InputError, match=r"7 \(epoch 2\), which ended in an error.*missing policy"):
        read_results(write_log(rows), "match")
    spec = HEADER["eval"] | {"config": {"epochs": 2, "score_on_error": True}}
    assert read_results(write_log(rows, eval=spec), "match")[-1] == (1,)


def build_reducer_header(reducer, reduced_values, reported):
    reduced = [{"sample_id": key, "value": value} for key, value in reduced_values.items()]
    score = {"name": "match", "scorer": "match", "reducer": reducer}
    return {
        "eval": HEADER["eval"] | {"config": {"epochs": 2, "epochs_reducer": [reducer]}},
        "results": {"scores": [score | {"metrics": {"accuracy": {"value": reported}}}]},
        "reductions": [{"scorer": "match", "reducer": reducer, "samples": reduced}],
    }


def test_a_reducer_adds_the_measure_that_inspect_reports(write_log, read_results):
    path = write_log(build_samples(), **build_reducer_header("max", {"007": "C", 7: "I"}, 0.5))
    rows = open_rows(path)
    assert (rows.reducers, rows.measures) == (("max",), ("match_max",))
    assert "reducer max" in rows.notes["match"]
    assert read_results(path, "id", "match_max") == [("007", 1), ("7", 0)] * 2
    assert read_results(path, "id", "epoch", "match") == EXPECTED


def test_without_a_reducer_the_reported_accuracy_pools_all_epochs(write_log):
    header = build_reducer_header(None, {}, 2 / 3)
    header["eval"]["config"]["epochs_reducer"] = []
    assert open_rows(write_log(build_samples("CICC", error={"message": "429"}), **header)).measures


def test_scores_that_contradict_the_reported_accuracy_are_refused(write_log, read_results):
    header = build_reducer_header("mean", {}, 0.375)
    assert len(read_results(write_log(build_samples(), **header), "match")) == 4
    with pytest.raises(InputError, match=r"averages 0.625 .* reported 0.375"):
        read_results(write_log(build_samples("CIPC"), **header), "match")


@pytest.mark.parametrize(
    ("fields", "reasons"),
    [
        ({"scores": {"match": {"value": "C", "history": []}}, "events": [{"cache": "write"}]}, []),
        ({"scores": {"match": {"value": "C", "history": [{"value": "I"}]}}}, ["edited"]),
        ({"events": [{"event": "model", "cache": "read"}]}, ["cache"]),
    ],
)
def test_edited_or_cached_results_may_predate_the_lock(write_log, fields, reasons):
    actual = open_rows(write_log(build_samples(**fields))).predating_reasons
    assert all(word in reason for word, reason in zip(reasons, actual, strict=True))


def test_metadata_text_times_and_tokens(write_log, read_first_row):
    fields = {
        "input": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"text": "attachment://q"}, {"image": "data"}]},
        ],
        "attachments": {"q": "Why?"},
        "choices": ["so", "no"],
        "target": ["A"],
        "total_time": 1.5,
        "model_usage": {"grader": {"output_tokens": 90}, "org/base": {"output_tokens": 7}},
    }
    spec = HEADER["eval"] | {"model": "org/base", "task": "quiz", "task_args": {"fewshot": 2}}
    samples = [sample | fields for sample in build_samples()]
    path = write_log(samples, eval=spec, plan={"config": {"temperature": 0.5}})
    expected_metadata = {"model": "org/base", "task": "quiz", "num_fewshot": 2, "temperature": 0.5}
    assert open_rows(path).metadata.to_dict() == expected_metadata
    assert read_first_row(path) == {
        **{"id": "007", "epoch": 1, "match": 1, "total_time": 1.5, "output_tokens": 7},
        **{"task": "quiz", "question": "Why?", "choices": ["so", "no"], "target": "A"},
    }


def test_an_unfinished_log_can_be_opened_on_request(write_log):
    path = write_log(build_samples("CI"), status="cancelled")
    (batch,) = open_rows(path, allow_incomplete=True).iter_batches(["match"])
    assert batch.get_numbers("match").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("rows", "header", "message"),
    [
        (build_samples(invalidation={"author": "x"}), {}, "incomplete: .* marked invalid"),
        (build_samples("CIP"), {}, r"incomplete: it lacks these samples: 7 \(epoch 2\)"),
        (build_samples(), {"results": {"total_samples": 6}}, "incomplete: it counts 6"),
        (build_samples(), {"status": "cancelled"}, 'incomplete: its status is "cancelled"'),
        (None, {}, "incomplete: it holds no samples"),
        (build_samples(), {"version": 3}, "version 3"),
        (build_samples(scores={"epoch": {"value": 1}}), {}, "name of another column"),
        (build_samples(scores={"match": 1}), {}, "structure that Inspect"),
    ],
)
def test_refused_logs(write_log, rows, header, message):
    with pytest.raises(InputError, match=message):
        open_rows(write_log(rows, **header))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_archive(build_samples(), header=None), "incomplete: it has no header.json"),
        (build_archive(build_samples())[:-30], "not a complete, readable archive"),
        (build_archive(build_samples(), 0).replace(b'"I"', b'"C"'), "checksum"),
        (build_archive(build_samples(), 12), "not deflate or zstd"),
        (build_archive(build_samples(metadata={"pad": " " * 5_000_000}), 93), "size is 4 MiB"),
        (build_archive(build_samples(), 93, get_size=lambda _: 10), "checksum"),
        (build_archive(build_samples(), 8, get_size=lambda _: 10), "checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_archives(write_file, content, message):
    with pytest.raises(InputError, match=message):
        open_rows(write_file("log.eval", content))


@pytest.mark.parametrize(
    ("pattern", "scorer", "row_count", "item_count", "mean", "standard_error"),
    [
        ("data_arc_qwen.json", "choice", 3, 3, 1 / 3, 1 / 3),
        ("data_arc_sonnet.json", "choice", 5, 5, 1, 0),
        ("log_streaming.eval", "match", 4, 2, 0.75, 0.25),
        ("log_formats.eval", "match", 1, 1, 0, None),
        ("log_formats.json", "match", 1, 1, 0, None),
        ("*_mj7khqpMM4GBCfVQozKgzB.eval", "match", 10, 10, 0.8, 2 / 15),
    ],
)
def test_real_logs(
    find_real_log, read_results, pattern, scorer, row_count, item_count, mean, standard_error
):
    scores_by_row = read_results(find_real_log(f"inspect/{pattern}"), "id", scorer)
    epochs = defaultdict(list)
    for item, score in scores_by_row:
        epochs[item].append(score)
    means = [statistics.mean(scores) for scores in epochs.values()]
    assert (len(scores_by_row), len(means)) == (row_count, item_count)
    assert statistics.mean(means) == pytest.approx(mean)
    assert (statistics.stdev(means) / item_count**0.5 if item_count > 1 else None) == pytest.approx(
        standard_error
    )


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("*_dPiJifoWeEQBrfWsAopzWr.eval", "no scores"), ("*_popularity.json", "cancelled")],
)
def test_real_incomplete_logs(find_real_log, pattern, cause):
    with pytest.raises(InputError, match=f"incomplete: .*{cause}"):
        open_rows(find_real_log(f"inspect/{pattern}"))
