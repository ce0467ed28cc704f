"""The cases of HELM, promptfoo, lighteval, Every Eval Ever, EvalPlus and SWE-bench that the public
files do not contain.
"""

import hashlib
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.errors import InputError
from prereg.readers import open_rows

LIGHTEVAL_TIME = "2026-03-02T15-00-00.000001"


def build_helm_entry(instance_id, name, mean, split="test", **fields):
    statistic = {"name": {"name": name, "split": split}, "count": 1, "mean": mean}
    return {"instance_id": instance_id, "train_trial_index": 0, "stats": [statistic], **fields}


@pytest.fixture
def write_array(write_file):
    return lambda name, rows: write_file(name, json.dumps(rows))


def test_helm_merges_metrics_and_omits_perturbations_and_other_splits(write_array, read_results):
    entries = [
        build_helm_entry("id1", "num_bytes", 5),
        build_helm_entry("id1", "exact_match", 1),
        build_helm_entry("id1", "exact_match", 0, perturbation={"name": "typos"}),
        build_helm_entry("id2", "exact_match", 0, "valid"),
    ]
    path = write_array("per_instance_stats.json", entries)
    assert read_results(path, "instance_id", "num_bytes", "exact_match") == [("id1", "5", 1)]
    source = open_rows(path)
    assert source.measures == ("exact_match",)
    assert source.predating_reasons == ("its start time is unknown",)
    write_array("stats.json", [{"name": {"name": "exact_match", "split": "test"}, "mean": 0}])
    with pytest.raises(InputError, match=r"averages 1 .* reported 0"):
        read_results(path, "exact_match")


def test_helm_requires_every_instance(write_array, write_file):
    states = [{"instance": {"id": name, "split": "valid"}} for name in ("id1", "id2")]
    write_file("scenario_state.json", {"request_states": states})
    path = write_array("per_instance_stats.json", [build_helm_entry("id1", "f1", 1, "valid")])
    with pytest.raises(InputError, match="no statistics: id2"):
        open_rows(path)


@pytest.fixture
def write_promptfoo(write_file):
    def write_output(questions, pass_count=None, **last_fields):
        results = [
            {"testIdx": index, "promptIdx": 0, "provider": {"id": "echo"}, "prompt": {}}
            | {"testCase": {}, "vars": {"q": question}, "success": True, "score": 1}
            for index, question in enumerate(questions)
        ]
        results[-1] |= last_fields
        total = sum(result["score"] for result in results)
        metrics = {"testPassCount": total if pass_count is None else pass_count, "score": total}
        summary = {"version": 3, "timestamp": "2026-03-02T15:00:00Z", "stats": {}}
        summary |= {"results": results[::-1], "prompts": [{"metrics": metrics}]}
        return write_file("output.json", {"results": summary})

    return write_output


def test_promptfoo_repetitions_are_not_separate_items(write_promptfoo, read_results):
    rows = read_results(write_promptfoo("aabb"), "testIdx", "repeat", "success")
    assert rows == [("0", "0", 1), ("0", "1", 1), ("2", "0", 1), ("2", "1", 1)]
    assert open_rows(write_promptfoo("aab")).implicit_factors == ()


def test_a_promptfoo_provider_error_is_missing(write_promptfoo, read_results):
    path = write_promptfoo("ab", failureReason=2, success=False, score=0)
    assert math.isnan(read_results(path, "success", allow_missing=True)[1][0])


def test_promptfoo_totals_must_match(write_promptfoo, read_results):
    with pytest.raises(InputError, match="counts 3 tests and has 2"):
        open_rows(write_promptfoo("ab", pass_count=3))
    with pytest.raises(InputError, match="Rows were edited"):
        read_results(write_promptfoo("ab", pass_count=1), "success")


def test_a_promptfoo_manual_rating_is_an_edit(write_promptfoo):
    grading = {"componentResults": [{"assertion": {"type": "human"}}]}
    (reason,) = open_rows(write_promptfoo("ab", gradingResult=grading)).predating_reasons
    assert "edited" in reason


@pytest.fixture
def write_lighteval(write_file):
    def write_output(details, scores, cache_directory="~/.cache"):
        config = {
            "total_evaluation_time_secondes": "60",
            "model_config": {"cache_dir": cache_directory},
        }
        results = {"config_general": config, "results": {"quiz|5": scores}}
        write_file(f"results/org/base/results_{LIGHTEVAL_TIME}.json", results)
        rows = [
            {"doc": {"id": doc_id, "task_name": "quiz|5", "query": "?"}, "metric": metrics}
            | {"model_response": {"text": "x"}}
            for doc_id, metrics in details
        ]
        name = f"details/org/base/{LIGHTEVAL_TIME}/details_quiz|5_{LIGHTEVAL_TIME}.parquet"
        path = write_file(name, b"")
        pq.write_table(pa.Table.from_pylist(rows), path)
        return path

    return write_output


def test_lighteval_merges_sampling_methods(write_lighteval, read_results):
    details = [("1", {"acc": 1}), ("2", {"acc": 0}), ("1", {"em": 0}), ("2", {"em": 0})]
    path = write_lighteval(details, {"acc": 0.5, "em": 0})
    assert read_results(path, "doc.id", "em", "acc") == [("1", "0", 1), ("2", "0", 0)]
    assert open_rows(path).metadata.to_dict() == {"task": "quiz", "num_fewshot": 5}


def test_lighteval_corpus_metrics_are_refused(write_lighteval, read_results):
    path = write_lighteval([("1", {"bleu": {"golds": ["a"]}, "length": 4})], {"length": 2})
    with pytest.raises(InputError, match="no per-item score"):
        read_results(path, "bleu")
    with pytest.raises(InputError, match=r"averages 4 .* reported 2"):
        read_results(path, "length")


def test_lighteval_needs_a_cache_of_its_own(write_lighteval, write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_rows(write_lighteval([("1", {"acc": 1})], {})).predating_reasons
    path = write_lighteval([("1", {"acc": 1})], {}, str(tmp_path / "cache"))
    assert open_rows(path).predating_reasons == ()
    write_file("results/org/base/results_earlier.json", {})
    assert "cache_dir" in open_rows(path).predating_reasons[0]


def build_instance_record(sample_id, result_id, score, **fields):
    return {
        **{"schema_version": "0.3.0", "evaluation_id": "run", "model_id": "org/base"},
        **{"evaluation_name": "quiz", "evaluation_result_id": result_id, "sample_id": sample_id},
        **{"input": {"raw": "?", "reference": ["a"]}, "evaluation": {"score": score}, **fields},
    }


def test_every_eval_ever_metrics_become_measures(write_file, read_results):
    records = [
        build_instance_record("1", "acc", 1),
        build_instance_record("1", "acc_norm", 0),
        build_instance_record("2", "acc", 0, error="timeout"),
    ]
    path = write_file("a_samples.jsonl", records)
    assert open_rows(path).measures == ("acc", "acc_norm")
    first, second = read_results(path, "sample_id", "acc_norm", "acc", allow_missing=True)
    assert first == ("1", "0", 1)
    assert math.isnan(second[-1])


def test_every_eval_ever_checks_the_checksum(write_file, read_results):
    path = write_file("a_samples.jsonl", [build_instance_record("1", None, 0)])
    details = {"file_path": "data/a_samples.jsonl", "hash_algorithm": "sha256"}
    details["checksum"] = hashlib.sha256(path.read_bytes()).hexdigest()
    aggregate = {"evaluation_id": "run", "evaluation_results": [], "model_info": {}}
    write_file("a.json", aggregate | {"detailed_evaluation_results": details})
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_results(path, "score") == [(0,)]
    write_file(path.name, [build_instance_record("1", None, 1)])
    with pytest.raises(InputError, match="checksum"):
        open_rows(path)


def test_evalplus_estimates_pass_at_k_for_both_suites(write_file, read_first_row):
    statuses = [("pass", "pass")] + [("pass", "fail")] * 3 + [("timeout", "pass")] * 16
    samples = [{"base_status": base, "plus_status": plus} for base, plus in statuses]
    row = read_first_row(write_file("r.json", {"date": "", "hash": "", "eval": {"t": samples}}))
    assert row == {
        "task_id": "t",
        "plus_pass_at_1": pytest.approx(0.05),
        "plus_pass_at_10": pytest.approx(0.5),
        "base_pass_at_1": pytest.approx(0.2),
        "base_pass_at_10": pytest.approx(1 - (10 * 9 * 8 * 7) / (20 * 19 * 18 * 17)),
    }


def test_swe_bench_counts_errors_and_empty_patches_as_unresolved(write_file, read_results):
    report = {"resolved_instances": 1, "resolved_ids": ["a"], "unresolved_ids": ["b"]}
    report |= {"error_ids": ["c"], "empty_patch_ids": ["d"], "incomplete_ids": ["e"]}
    rows = read_results(write_file("r.json", report), "instance_id", "resolved")
    assert rows == [("a", 1), ("b", 0), ("c", 0), ("d", 0)]
    with pytest.raises(InputError, match="Rows were edited"):
        read_results(write_file("r.json", report | {"resolved_ids": ["a", "b"]}), "resolved")


def test_humaneval_with_added_fields_keeps_its_own_factors(write_file):
    row = {"task_id": "t", "completion": "", "result": "passed", "passed": True}
    assert open_rows(write_file("r.jsonl", [row, row])).implicit_factors == ("sample",)
    path = write_file("r.jsonl", [row | {"model": model} for model in "ab"])
    assert open_rows(path).implicit_factors == ()
