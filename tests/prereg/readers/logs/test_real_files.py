"""Each public file of another tool gives that tool's score, or an error that says why not."""

import statistics

import pytest

from harness.errors import InputError
from prereg.readers import find_log_files, open_rows

BBH_SCORES = {
    "boolean_expressions": 0.9,
    "causal_judgement": 0.8,
    "date_understanding": 0.7,
    "disambiguation_qa": 0.9,
    "formal_fallacies": 0.8,
    "hyperbaton": 1.0,
    "logical_deduction_five_objects": 0.7,
    "logical_deduction_seven_objects": 0.4,
}


@pytest.mark.parametrize(
    ("pattern", "measure", "item_count", "score"),
    [
        *(
            (f"lm-eval/bbh-group/samples_*_{task}_*", "exact_match", 10, score)
            for task, score in BBH_SCORES.items()
        ),
        ("helm/*/per_instance_stats.json", "exact_match", 9, 1 / 9),
        ("promptfoo/simple-cli/output.json", "success", 4, 1),
        ("promptfoo/named-metrics/output.json", "success", 5, 0.8),
        ("every-eval-ever/instance_level_data/*", "score", 3, 1 / 3),
        ("lighteval/details/**/*.parquet", "acc", 2, 0),
        ("evalplus/*.json", "base_pass_at_1", 164, 145 / 164),
        ("humaneval/*.jsonl", "passed", 164, 106 / 492),
        ("swe-bench/*.json", "resolved", 18, 4 / 18),
        ("inspect/*.eval", "match", 10, 0.7),
    ],
)
def test_the_first_measure_is_the_tools_score(
    find_real_log, read_results, pattern, measure, item_count, score
):
    path = find_real_log(f"tools/{pattern}")
    source = open_rows(path)
    rows = read_results(path, source.id_column, measure)
    assert source.measures[0] == measure
    assert len(dict(rows)) == item_count
    assert statistics.mean(value for _, value in rows) == pytest.approx(score)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("lm-eval/bbh-group/results_*", "summary.*Import the samples_"),
        ("lm-eval/masakhaner-f1/*.json", "summary.*Import the samples_"),
        *(
            (f"helm/*/{name}.json", "summary.*per_instance_stats")
            for name in ("stats", "run_spec", "scenario", "scenario_state")
        ),
        ("every-eval-ever/75e7*.json", "summary.*detailed_evaluation_results"),
        ("every-eval-ever/f3a1*.json", "summary.*detailed_evaluation_results"),
        ("every-eval-ever/*_samples.jsonl", "averages 1 .* reported 0.75"),
        ("lighteval/results/**/*.json", "summary.*--save-details"),
        ("inspect/mbpp.json", "incomplete: it lacks these samples"),
        ("inspect/frontierscience.json", 'incomplete: its status is "error"'),
    ],
)
def test_a_file_without_the_tools_score_is_refused(find_real_log, read_results, pattern, message):
    with pytest.raises(InputError, match=message):
        read_results(find_real_log(f"tools/{pattern}"), "score")


@pytest.mark.parametrize(
    ("pattern", "model", "task", "began", "reason_count"),
    [
        ("lm-eval/bbh-group/*hyperbaton*", "gpt-4o", "leaderboard_bbh_hyperbaton", "2024-11-21", 0),
        ("helm/*/per_*", "openai/gpt2", "mmlu:subject=philosophy", "2025-11-05", 0),
        ("promptfoo/simple-cli/*", "openai:gpt-4o-mini", None, "2024-10-04", 1),
        ("every-eval-ever/inst*/*", "ollama/qwen2.5-0.5b", "allenai/ai2_arc", "2025-10-20", 0),
        ("lighteval/**/*.parquet", "eee-smoke/dummy-model", "anli:r1", "2026-08-10T03:22:07", 1),
        ("inspect/*.eval", "google/gemini-2.5-pro", "popularity", "2025-09-15T19:04:34", 0),
    ],
)
def test_metadata_has_the_same_names(find_real_log, pattern, model, task, began, reason_count):
    source = open_rows(find_real_log(f"tools/{pattern}"))
    assert (source.metadata.model, source.metadata.task) == (model, task)
    assert source.began.isoformat().startswith(began)
    assert len(source.predating_reasons) == reason_count
    assert "question" in source.columns


def test_humaneval_samples_are_numbered_within_their_task(find_real_log, read_results):
    rows = read_results(find_real_log("tools/humaneval/*.jsonl"), "task_id", "sample", "passed")
    assert [sample for _, sample, _ in sorted(rows)] == ["0", "1", "2"] * 164
    assert len({task for task, _, passed in rows if passed}) == 62


def test_rows_at_reads_a_log_as_plain_json(find_real_log, read_results):
    path = find_real_log("tools/promptfoo/named-metrics/output.json")
    scores = read_results(path, "gradingResult.score", rows_at="results.results")
    assert sum(score for (score,) in scores) == 9


def test_directory_search_finds_each_log_once(find_real_log):
    directory = find_real_log("tools/helm").parent
    assert len(find_log_files(directory)) == 21
