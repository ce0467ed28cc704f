import json
import statistics
from itertools import product

import pytest

import prereg
from prereg.plan.document import read_document
from tests.support import logs, studies

TOPICS = [f"topic {number}" for number in range(10)]


def draft_run(tmp_path, source, **options):
    prereg.init(tmp_path / "study", from_file=source, **options)
    return read_document(tmp_path / "study").values["runs"]["eval"]


def write_suite(directory, seed=0, metrics=("acc,none", "acc,none")):
    """The gains of org/tuned over org/base are 0.5 on 20 items and 0.25 on 60."""
    for model, accuracies in (("base", (0.3, 0.5)), ("tuned", (0.8, 0.75))):
        tasks = {
            task: {
                key: logs.generate_scores(count, accuracy / (1 + index), f"{seed}{model}")
                for index, key in enumerate(keys.split())
            }
            for task, count, accuracy, keys in zip(
                ("art", "law"), (20, 60), accuracies, metrics, strict=True
            )
        }
        logs.write_lm_eval_logs(directory / model, f"org/{model}", tasks, num_fewshot=5)
    return directory


@pytest.mark.parametrize(
    "metrics",
    [
        ("acc,none", "acc,none"),
        ("acc,none", "exact_match,get-answer"),
        ("acc,none", "exact_match,strict exact_match,flexible"),
    ],
)
def test_a_drafted_suite_gives_its_macro_and_micro_gains(tmp_path, metrics):
    run, study = (
        draft_run(tmp_path, write_suite(tmp_path / "pilot", 0, metrics)),
        tmp_path / "study",
    )
    assert run["expect"] == [
        {"num_fewshot": 5},
        {"where": {"model": "base"}, "model": "org/base"},
        {"where": {"model": "tuned"}, "model": "org/tuned"},
    ]
    assert run["items"] == {"path": "items.jsonl", "id": ["task", "doc_id"]}
    assert studies.read_lines(study / "items.jsonl")[1] == {
        "task": "art",
        "doc_id": "1",
        "question": "Which color has the art sample number 1?",
        "choices": logs.CHOICES,
        "target": "1",
        "doc.subject": "art",
    }
    prereg.lock(study)
    prereg.import_results(study, write_suite(tmp_path / "fresh", 1, metrics))
    verdict = prereg.verdict(study)
    assert [cell.estimate for cell in verdict.cells] == pytest.approx([0.375, 0.3125, 0.5, 0.25])
    assert verdict.confirms("wins")


def test_repeating_the_drafts_own_results_confirms_nothing(tmp_path):
    draft_run(tmp_path, write_suite(tmp_path / "pilot"))
    prereg.lock(tmp_path / "study")
    prereg.import_results(tmp_path / "study", write_suite(tmp_path / "repeated"))
    assert prereg.verdict(tmp_path / "study").gates[0].standing == "exploratory"


def test_logs_of_one_model_are_drafted_by_the_setting_that_varies(tmp_path):
    for shots in (0, 5):
        tasks = {"art": {"acc,none": logs.generate_scores(20, 0.5, shots)}}
        logs.write_lm_eval_logs(tmp_path / "logs" / str(shots), "org/base", tasks, shots)
    run = draft_run(tmp_path, tmp_path / "logs")
    assert (run["factors"], run["expect"][0]) == ({"num_fewshot": [0, 5]}, {"model": "org/base"})
    prereg.lock(tmp_path / "study")
    assert prereg.import_results(tmp_path / "study", tmp_path / "logs").attempts[0].rows == 40


def test_a_dummy_listing_drafts_a_command_for_real_models(tmp_path):
    tasks = {task: {"acc,none": logs.generate_scores(20, 0.25, 0)} for task in ("art", "law")}
    listing = logs.write_lm_eval_logs(tmp_path / "listing", None, tasks, 5, backend="dummy")
    run = draft_run(tmp_path, listing, models=["org/small", "org/large"])
    assert (run["task"], run["factors"]) == ("command", {"model": ["org/small", "org/large"]})
    assert " ".join(run["command"]).startswith("lm_eval --model hf --model_args pretrained={model}")
    assert run["expect"][0] == {"num_fewshot": 5}
    assert "seen_results" not in read_document(tmp_path / "study").values
    assert prereg.check(tmp_path / "study").rows == 80


def update_json(path, update):
    document = json.loads(path.read_text())
    update(document)
    path.write_text(json.dumps(document))


def test_a_drafted_command_repeats_the_prompt_settings_of_lm_eval(tmp_path):
    def add_settings(results):
        results["config"]["fewshot_seed"] = 7
        results.update(chat_template="x", fewshot_as_multiturn=False, system_instruction="Hi {a}")

    directory, models = write_suite(tmp_path / "logs"), ["org/small", "org/large"]
    update_json(next(directory.glob("base/results_*")), add_settings)
    with pytest.raises(prereg.InputError, match="differ in chat_template"):
        draft_run(tmp_path, directory, models=models)
    assert (
        "--apply_chat_template --fewshot_as_multiturn false --system_instruction Hi {{a}} "
        "--seed 0,1234,1234,7"
    ) in " ".join(draft_run(tmp_path, directory / "base", models=models)["command"])


@pytest.mark.parametrize(
    ("model", "solver"), [("org/m", "--solver cot -S n=2 "), ("none/none", "")]
)
def test_a_drafted_command_repeats_the_settings_of_inspect(tmp_path, model, solver):
    settings = {
        "solver": "cot",
        "solver_args_passed": {"n": 2},
        "model_roles": {"grader": {"model": "org/judge", "config": {"seed": 1}, "args": {}}},
        "model_generate_config": {"top_p": 0.5, "reasoning_effort": "high"},
    }
    path = logs.write_inspect_log(tmp_path / "log.json", model, [[0], [1]] * 10)
    update_json(path, lambda log: log["eval"].update(settings))
    command = draft_run(tmp_path, path, models=["org/small", "org/large"])["command"]
    assert (
        f'{{model}} {solver}--model-role grader={{"model": "org/judge", "seed": 1}} '
        "--top-p 0.5 --reasoning-effort high"
    ) in " ".join(command)
    assert ("seen_results" in read_document(tmp_path / "study").values) == bool(solver)


def test_an_incomplete_or_repeated_directory_is_refused(tmp_path):
    directory = write_suite(tmp_path / "logs")
    next((directory / "tuned").glob("samples_art*")).unlink()
    with pytest.raises(prereg.InputError, match='no log of the task "art" for model=org/tuned'):
        draft_run(tmp_path, directory)
    write_suite(directory / "again")
    with pytest.raises(prereg.InputError, match=r"again/base/samples_art.* and base/samples_art"):
        draft_run(tmp_path, directory)


def test_a_public_group_is_drafted_as_a_suite(tmp_path):
    run = draft_run(tmp_path, studies.get_shared_path("tools/lm-eval/bbh-group"))
    assert (run["measures"], run["factors"]) == (["exact_match"], {"model": ["a", "b"]})
    assert prereg.check(tmp_path / "study").runs[0].items == 80


@pytest.mark.parametrize(
    ("reducer", "reduce", "derivation"),
    [
        ("max", max, {"reduce": "max"}),
        ("median", statistics.median, {"reduce": "median"}),
        ("mode", statistics.mode, {"reduce": "majority"}),
        ("at_least_2", lambda scores: int(sum(scores) >= 2), {"at_least": 2}),
        ("pass_at_2", lambda scores: [0, 2 / 3, 1, 1][sum(scores)], {"pass_at": 2}),
    ],
)
def test_a_reducer_is_drafted_as_a_derived_measure(tmp_path, reducer, reduce, derivation):
    scores = {"a": [[0, 0, 0], [0, 1, 0]] * 10, "b": [[1, 0, 1], [0, 0, 1]] * 10}
    for model, epoch_scores in scores.items():
        logs.write_inspect_log(
            tmp_path / f"logs/{model}.json", model, epoch_scores, reducer, reduce
        )
    run = draft_run(tmp_path, tmp_path / "logs")
    assert run["derive"] == {f"match_{reducer}": derivation | {"measure": "match", "over": "epoch"}}
    prereg.lock(tmp_path / "study")
    prereg.import_results(tmp_path / "study", tmp_path / "logs")
    mean_a, mean_b = (statistics.mean(map(reduce, values)) for values in scores.values())
    assert prereg.verdict(tmp_path / "study").cells[0].estimate == pytest.approx(mean_b - mean_a)


COLUMNS = {
    "topic": lambda index, _: TOPICS[index % 10],
    "passage": lambda index, _: f"Passage {index // 3}",
    "body": lambda index, _: f"A long text that two questions share, number {index // 2}. " * 2,
    "dialogue_id": lambda index, _: index // 15,
    "answer": lambda index, _: "ABCDEFGHIJ"[index % 10],
    "gt": lambda index, _: f"({'ABCDEFGHIJ'[index % 10]})",
    "gold_city": lambda index, _: TOPICS[index % 10],
    "result": lambda index, _: f"Error{index % 7}",
    "note": lambda index, correct: "passed" if correct else f"failed: Error{index % 7}",
    "author": lambda index, _: f"author {index % 8}",
}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (["answer", "gt", "gold_city", "result", "note"], None),
        (["answer", "author"], "author"),
        (["author", "topic"], "topic"),
        (["topic", "passage"], "passage"),
        (["topic", "body"], "body"),
        (["dialogue_id"], "dialogue_id"),
    ],
)
def test_the_cluster_is_the_shared_column_and_never_an_outcome_or_answer(
    tmp_path, columns, expected
):
    rows = [
        {"id": f"q{index}", "correct": score}
        | {name: COLUMNS[name](index, score) for name in columns}
        for index, score in enumerate(logs.generate_scores(60, 0.5, 0))
    ]
    run = draft_run(tmp_path, studies.write_csv(tmp_path / "pilot.csv", rows))
    assert run["items"].get("cluster") == expected


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("rating", [2, 3, 5], [1, 5]),
        ("judge_score", [0, 4, 9], [0, 10]),
        ("score", [0, 1, 1], None),
        ("score", [0.5, 2.5, 3], None),
        ("tokens", [2, 3, 5], None),
    ],
)
def test_a_rating_gets_a_range(tmp_path, name, values, expected):
    rows = [{"id": index, name: values[index % 3]} for index in range(30)]
    run = draft_run(tmp_path, studies.write_csv(tmp_path / "pilot.csv", rows))
    assert run.get("ranges", {}).get(name) == expected


def test_a_directory_of_tables_is_compared_by_file_name(tmp_path):
    for name, accuracy in (("new", 0.8), ("old", 0.4)):
        scores = logs.generate_scores(20, accuracy, name)
        studies.write_csv(
            tmp_path / f"pilot/{name}.csv", [{"id": i, "correct": s} for i, s in enumerate(scores)]
        )
    assert draft_run(tmp_path, tmp_path / "pilot")["factors"] == {"model": ["old", "new"]}


def draft_table(tmp_path, rows):
    """Return the run and the primary test that are drafted from `rows`."""
    run = draft_run(tmp_path, studies.write_csv(tmp_path / "pilot.csv", rows))
    return run, read_document(tmp_path / "study").values["families"]["primary"]["tests"][0]


@pytest.mark.parametrize(("baseline", "candidate"), [("old", "new"), ("step-500", "step-1000")])
@pytest.mark.parametrize("model_column", ["model", "model_id"])
def test_a_table_is_drafted_as_the_gain_in_its_score_between_its_models(
    tmp_path, model_column, baseline, candidate
):
    combinations = product(range(20), ("t1", "t2"), (candidate, baseline))
    rows = [
        {"index": row, "question": f"Question {item}", "template": template, model_column: model}
        | {"latency": 100 + row, "correct": int(model == candidate or item < 15)}
        for row, (item, template, model) in enumerate(combinations)
    ]
    run, test = draft_table(tmp_path, rows)
    assert (run["items"]["id"], test["measure"]) == ("question", "correct")
    prereg.lock(tmp_path / "study")
    prereg.import_results(tmp_path / "study", tmp_path / "pilot.csv")
    assert prereg.verdict(tmp_path / "study").cells[0].estimate == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [(("tuned", "base"), {"measure": "base"}), (("difficulty", "correct"), {"model": "a"})],
)
def test_two_columns_are_compared_only_if_they_are_alike(tmp_path, columns, expected):
    rows = [{"id": index} | dict.fromkeys(columns, index % 2) for index in range(20)]
    assert draft_table(tmp_path, rows)[1]["minus"] == expected


def test_a_table_whose_tasks_reuse_ids_is_drafted_as_a_suite(tmp_path):
    rows = [
        {"task": task, "id": index, "model": model, "correct": int(model == "b" and index < 10)}
        for task, count in (("art", 20), ("law", 40))
        for index, model in product(range(count), "ab")
    ]
    draft_table(tmp_path, rows)
    prereg.lock(tmp_path / "study")
    prereg.import_results(tmp_path / "study", tmp_path / "pilot.csv")
    macro, micro = prereg.verdict(tmp_path / "study").cells[:2]
    assert (macro.estimate, micro.estimate) == pytest.approx(((0.5 + 0.25) / 2, 20 / 60))


def test_a_factor_with_a_reserved_name_is_named_in_the_error(tmp_path):
    rows = [{"id": index, "run": run, "correct": 1} for index, run in product(range(9), "xy")]
    with pytest.raises(prereg.InputError, match='the column "run" distinguishes'):
        draft_table(tmp_path, rows)
