import math
import shutil
import statistics
from datetime import UTC, datetime

import pytest

from harness.errors import InputError
from prereg.readers import open_rows

TIMESTAMP = "2026-03-02T15-00-00.000001"
FILTERS = ("strict-match", "flexible-extract")


def build_samples(ids=range(3), values=(0, 1, 0), metric="exact_match", filters=FILTERS):
    return [
        {"doc_id": doc_id, "doc": {"q": "?"}, "resps": [], "filtered_resps": []}
        | {"filter": filter_name, metric: value}
        for filter_name in filters
        for doc_id, value in zip(ids, values, strict=False)
    ]


@pytest.fixture
def write_log(write_file):
    def write_files(samples, prefix="results", scores=None, task_config=None, **config):
        scores = scores or {f"exact_match,{name}": 1 / 3 for name in FILTERS}
        results = {
            "results": {"my_task": {"alias": "my_task", **scores}},
            "configs": {"my_task": task_config or {}},
            "versions": {},
            "n-samples": {"my_task": {"original": 9, "effective": 3}},
            "config": config,
            "date": 86400.0,
        }
        if prefix:
            write_file(f"{prefix}_{TIMESTAMP}.json", results)
        return write_file(f"samples_my_task_{TIMESTAMP}.jsonl", samples)

    return write_files


@pytest.fixture
def write_metric_log(write_log):
    def write_files(metric, values, reported, aggregation=None):
        samples = build_samples(values=values, metric=metric, filters=["none"])
        task_config = {"metric_list": [{"metric": metric, "aggregation": aggregation}]}
        return write_log(samples, scores={f"{metric},none": reported}, task_config=task_config)

    return write_files


def test_the_filter_is_a_factor(write_log, read_results):
    path = write_log(build_samples())
    rows = open_rows(path)
    assert (rows.kind, rows.id_column, rows.implicit_factors) == ("lm-eval", "doc_id", ("filter",))
    assert rows.measures == ("exact_match",)
    expected = [(str(doc_id), name, doc_id % 2) for name in FILTERS for doc_id in range(3)]
    assert read_results(path, "doc_id", "filter", "exact_match") == expected


def test_numbers_and_booleans_stored_as_text(write_metric_log, read_results):
    path = write_metric_log("acc", ["True", "5e-1", False], 0.5)
    assert read_results(path, "acc") == [(1,), (0.5,), (0,)]


@pytest.mark.parametrize(
    ("prefix", "began", "reasons"),
    [
        ("results", datetime(1970, 1, 2, tzinfo=UTC), ()),
        ("my_name", datetime(1970, 1, 2, tzinfo=UTC), ()),
        (None, datetime(2026, 3, 2, 1, 0, 0, 1, tzinfo=UTC), ("its start time is unknown",)),
    ],
)
def test_start_time(write_log, prefix, began, reasons):
    rows = open_rows(write_log(build_samples(), prefix))
    assert (rows.began, rows.predating_reasons) == (began, reasons)


def test_a_renamed_or_cached_log_may_predate_the_lock(write_log, write_file):
    renamed = open_rows(write_file("a.jsonl", build_samples()))
    assert (renamed.began, renamed.predating_reasons) == (None, ("its start time is unknown",))
    (reason,) = open_rows(write_log(build_samples(), use_cache="cache")).predating_reasons
    assert "use_cache" in reason


@pytest.mark.parametrize(
    "model_args", ["pretrained=org/base,revision=v2", {"pretrained": "org/base", "revision": "v2"}]
)
def test_metadata(write_log, model_args):
    task_config = {"num_fewshot": 5, "generation_kwargs": {"temperature": 0.7, "max_gen_toks": 9}}
    path = write_log(build_samples(), task_config=task_config, model_args=model_args, random_seed=3)
    assert open_rows(path).metadata.to_dict() == {
        "model": "org/base",
        "revision": "v2",
        "task": "my_task",
        "num_fewshot": 5,
        "temperature": 0.7,
        "max_tokens": 9,
        "seed": 3,
    }


@pytest.mark.parametrize(
    ("document", "question", "choices"),
    [
        ({"passage": "A long passage.", "Question": "Why?"}, "Why?", ["A", "B"]),
        ({"id": "x", "stem": "Why?", "choices": {"text": ["so", "no"]}}, "Why?", ["so", "no"]),
    ],
)
def test_item_text(write_log, read_first_row, document, question, choices):
    arguments = {f"gen_args_{label}": {"arg_0": "Q", "arg_1": f" {label}"} for label in "AB"}
    fields = {"doc": document, "arguments": arguments, "target": "1"}
    row = read_first_row(write_log([sample | fields for sample in build_samples()]))
    texts = [row[column] for column in ("task", "question", "choices", "target")]
    assert texts == ["my_task", question, choices, "1"]


@pytest.mark.parametrize(
    ("samples", "prefix", "message"),
    [
        (build_samples()[:1], "results", r"3 items and it has 1. Missing doc_id: 1, 2\."),
        (build_samples()[:3], "results", 'the filter "flexible-extract" lacks doc_id: 0, 1, 2'),
        (build_samples()[:5], None, 'the filter "flexible-extract" lacks doc_id: 2'),
        (build_samples([4, 8]), "results", "incomplete: .* it has 2. Finish"),
        ([row | {"filter": None} for row in build_samples()], None, 'no "filter" field'),
        ([*build_samples(), {"exact_match": 1}], None, "structure that lm-eval .*doc_id"),
    ],
)
def test_incomplete_or_malformed_logs_are_refused(write_log, samples, prefix, message):
    with pytest.raises(InputError, match=message):
        open_rows(write_log(samples, prefix))


def test_an_unfinished_log_can_be_opened_on_request(write_log):
    path = write_log(build_samples()[:2])
    path.write_text(path.read_text() + '{"doc_id": 2, "do')
    (batch,) = open_rows(path, allow_incomplete=True).iter_batches(["exact_match"])
    assert batch.get_numbers("exact_match").tolist() == [0, 1]


def test_a_subset_of_ids_is_complete(write_log, read_results):
    assert len(read_results(write_log(build_samples([4, 6, 8])), "exact_match")) == 6


def test_an_edited_score_is_refused(write_log, read_results):
    samples = build_samples()
    samples[-1]["exact_match"] = 1
    with pytest.raises(InputError, match=r"averages 0.6666667 .* reported 0.3333333. Rows were"):
        read_results(write_log(samples), "exact_match")


def test_perplexity_is_replaced_by_its_logarithm(write_metric_log, read_results):
    path = write_metric_log("perplexity", [-1.0, -2.0, -6.0], math.exp(3))
    assert read_results(path, "log_perplexity") == [(1,), (2,), (6,)]
    assert open_rows(path).measures == ("log_perplexity",)
    with pytest.raises(InputError, match=r'log-likelihoods.*"log_perplexity"'):
        read_results(path, "perplexity")


@pytest.mark.parametrize(
    ("metric", "values", "ratio"),
    [
        ("word_perplexity", [[-2, 1], [-4, 2], [-12, 3]], 3),
        ("bits_per_byte", [[-2, 1], [-4, 2], [-12, 3]], 3 / math.log(2)),
        ("inst_level_strict_acc", [[True], [True, False], [False] * 2], 0.4),
    ],
)
def test_pooled_metrics_become_totals_and_counts(
    write_metric_log, read_results, metric, values, ratio
):
    path = write_metric_log(metric, values, ratio)
    total, count = (
        sum(value for (value,) in read_results(path, f"{metric}.{part}"))
        for part in ("total", "count")
    )
    assert total / count == pytest.approx(ratio)
    with pytest.raises(InputError, match=f"statistic: ratio, measure: {metric}.total"):
        read_results(path, metric)


def test_classification_pairs_become_two_measures(write_metric_log, read_results):
    path = write_metric_log("mcc", [[1, 0], [0, 0], [1, 1]], 0.5, "matthews_corrcoef")
    assert read_results(path, "mcc.target", "mcc.prediction") == [("1", 0), ("0", 0), ("1", 1)]
    with pytest.raises(InputError, match="statistic f1 or mcc"):
        read_results(path, "mcc")


def test_the_brier_score_is_computed_for_each_item(write_metric_log, read_results):
    values = [[0, "[0.75 0.25]"], [1, "[1.0e+00\n 0.0e+00]"], [1, [0.5, 0.5]]]
    path = write_metric_log("brier_score", values, 0.875)
    assert read_results(path, "brier_score") == [(0.125,), (2,), (0.5,)]


def test_another_aggregation_is_not_read_as_a_mean(write_metric_log, read_results):
    path = write_metric_log("length", [1, 2, 9], 2, "median")
    assert read_results(path, "length.value") == [(1,), (2,), (9,)]
    with pytest.raises(InputError, match=r'averages 4 .* reported 2\..*"length.value"'):
        read_results(path, "length")
    assert (
        len(read_results(write_metric_log("length", [1, 2, 3], 2, "median"), "length.value")) == 3
    )


@pytest.mark.parametrize(
    ("pattern", "metric", "item_count", "mean", "standard_error"),
    [
        *(
            (f"qwen3-8b-{gpu}/samples_*_{task}_*", metric, 20, mean, standard_error)
            for gpu in ("h100", "l40s")
            for task, metric, mean, standard_error in [
                ("belief", "acc", 0.45, 0.11413),
                ("desire", "acc", 0.60, 0.11239),
                ("intention", "exact_match", 0.20, 0.09177),
            ]
        ),
        ("llama3-8b-asdiv/samples_*", "acc", 50, 0.92, 0.03876),
    ],
)
def test_real_samples(
    find_real_log, read_results, pattern, metric, item_count, mean, standard_error
):
    scores = dict(read_results(find_real_log(f"lm-eval/{pattern}"), "doc_id", metric)).values()
    assert len(scores) == item_count
    assert statistics.mean(scores) == pytest.approx(mean)
    assert statistics.stdev(scores) / item_count**0.5 == pytest.approx(standard_error, abs=1e-5)


def test_a_real_old_log_has_no_filter(find_real_log):
    rows = open_rows(find_real_log("lm-eval/llama3-8b-asdiv/samples_*"))
    assert rows.implicit_factors == ()
    assert rows.began.isoformat().startswith("2024-08-21T03:41:44")


@pytest.mark.parametrize(
    ("pattern", "metric"),
    [
        ("lm-eval/qwen3-8b-h100/samples_*_intention_*", "micro_f1"),
        ("tools/lm-eval/masakhaner-f1/samples_*", "f1"),
    ],
)
def test_a_real_corpus_metric_is_refused(find_real_log, read_results, pattern, metric):
    with pytest.raises(InputError, match=f'"{metric}" holds lists.* no per-item score'):
        read_results(find_real_log(pattern), metric)


def test_a_real_truncated_log_is_refused(find_real_log, write_file, tmp_path):
    original = find_real_log("lm-eval/llama3-8b-asdiv/samples_*")
    shutil.copy(find_real_log("lm-eval/llama3-8b-asdiv/results_*"), tmp_path)
    path = write_file(original.name, b"".join(original.read_bytes().splitlines(True)[:48]))
    with pytest.raises(InputError, match=r"incomplete.*Missing doc_id: 48, 49"):
        open_rows(path)
