import shutil

import pandas as pd
import pytest

import prereg
from tests.support import logs, studies
from tests.support.docs_examples import run_command

ITEM_COUNTS = {"art": 20, "law": 60}
ACCURACIES = {"base": {"art": 0.2, "law": 0.5}, "tuned": {"art": 0.9, "law": 0.6}}
EXPECT = [
    {"num_fewshot": 5},
    {"where": {"model": "base"}, "model": "org/base-7b"},
    {"where": {"model": "tuned"}, "model": "org/tuned-7b"},
]


def select_question(document):
    return {"question": document["question"]}


def lock_suite(study, expect=EXPECT, build_item=select_question, missing="error"):
    items = [
        {"task": task, "doc_id": index, **build_item(document)}
        for task, count in ITEM_COUNTS.items()
        for index, document in enumerate(logs.build_documents(task, count))
    ]
    studies.write_lines(study / "items.jsonl", items)
    run = {
        "task": "import",
        "items": {"path": "items.jsonl", "id": ["task", "doc_id"]},
        "factors": {"model": ["base", "tuned"]},
        "measures": ["acc"],
        "expect": expect,
    }
    gain = {"measure": "acc", "where": {"model": "tuned"}, "minus": {"model": "base"}}
    gain["missing"] = missing
    tests = [{"name": "macro", "statistic_per": "task", **gain}, {"name": "micro", **gain}]
    families = {"primary": {"run": "suite", "resamples": 500, "tests": tests}}
    gates = {"wins": {"families": ["primary"], "tests": ["macro"], "require": ["ci_low > 0"]}}
    studies.write_plan(
        study, {"prereg": 1, "runs": {"suite": run}, "families": families, "gates": gates}
    )
    prereg.lock(study)


def write_run(study, level, model=None, scores_of=None, num_fewshot=5, **options):
    source = scores_of or level
    tasks = {
        task: {"acc,none": logs.generate_scores(count, ACCURACIES[source][task], source)}
        for task, count in ITEM_COUNTS.items()
    }
    model = model or f"org/{level}-7b"
    return logs.write_lm_eval_logs(study / "logs" / level, model, tasks, num_fewshot, **options)


def test_a_directory_is_one_import_with_macro_and_micro_averages(tmp_path):
    lock_suite(tmp_path)
    write_run(tmp_path, "base"), write_run(tmp_path, "tuned")
    prereg.import_results(tmp_path, tmp_path / "logs")
    verdict = prereg.verdict(tmp_path)
    estimates = [cell.estimate for cell in verdict.cells]
    assert estimates == pytest.approx([(0.7 + 0.1) / 2, (20 * 0.7 + 60 * 0.1) / 80])
    assert verdict.confirms("wins")
    file = prereg.status(tmp_path).history[-1].files[-1]
    assert (file.levels, file.row_count) == ({"model": "tuned"}, 60)
    assert file.metadata == {"model": "org/tuned-7b", "task": "law", "num_fewshot": 5}
    status_text = run_command(f"prereg status {tmp_path}")[1]
    page = prereg.report(tmp_path).page
    for text in (status_text, (tmp_path / page).read_text()):
        assert "model=tuned: model org/tuned-7b, num_fewshot 5, task law; 60 rows" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_fewshot": 0}, "has num_fewshot 0, expected 5"),
        ({"model": "org/other"}, "has model 'org/other', expected 'org/tuned-7b' for model=tuned"),
        ({"model": "org/base-7b"}, "a duplicate row"),
    ],
)
def test_a_log_that_contradicts_expect_is_refused(tmp_path, options, message):
    lock_suite(tmp_path)
    write_run(tmp_path, "base"), write_run(tmp_path, "tuned", **options)
    status, _, error = run_command(f"prereg import {tmp_path} {tmp_path / 'logs'}")
    assert (status, message in error) == (2, True), error
    assert not prereg.status(tmp_path).attempts


def test_swapped_logs_and_converted_tables_do_not_meet_expect(tmp_path):
    lock_suite(tmp_path)
    base, tuned = write_run(tmp_path, "base"), write_run(tmp_path, "tuned")
    with pytest.raises(prereg.InputError, match="does not match `expect`"):
        prereg.import_results(tmp_path, "model=base", tuned, "model=tuned", base)
    table = pd.DataFrame({"task": "art", "doc_id": [0], "model": "base", "acc": 1})
    with pytest.raises(prereg.InputError, match="states no num_fewshot"):
        prereg.import_results(tmp_path, table)


def test_levels_that_are_model_names_need_no_word_and_cannot_be_swapped(tmp_path):
    lock_suite(tmp_path, expect=[])
    base, tuned = (write_run(tmp_path, level, f"/home/user/{level}") for level in ACCURACIES)
    with pytest.raises(prereg.InputError, match="Give it as model=tuned"):
        prereg.import_results(tmp_path, "model=base", tuned, "model=tuned", base)
    prereg.import_results(tmp_path, tmp_path / "logs")
    assert prereg.verdict(tmp_path).confirms("wins")
    assert not any(
        b"/home/user" in data for data in studies.read_snapshot(tmp_path / "record").values()
    )


def test_expect_can_name_one_subtask(tmp_path):
    lock_suite(tmp_path, expect=[*EXPECT[1:], {"where": {"task": "law"}, "num_fewshot": 3}])
    write_run(tmp_path, "base"), write_run(tmp_path, "tuned")
    with pytest.raises(prereg.InputError, match=r"samples_law.*expected 3 for task=law"):
        prereg.import_results(tmp_path, tmp_path / "logs")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"where": {"model": "tuning"}, "seed": 1}, 'no level "tuning"'),
        ({"where": {"task": "lw"}, "seed": 1}, 'no item has task "lw"'),
        ({"where": {"prompt": "x"}, "seed": 1}, "takes a factor"),
        ({"where": {"model": "base"}}, "no metadata key"),
        ({"shots": 5}, 'unknown key "shots"'),
    ],
)
def test_an_expectation_that_could_never_apply_is_refused(tmp_path, entry, message):
    with pytest.raises(prereg.InputError, match=message):
        lock_suite(tmp_path, expect=[entry])


def test_one_result_under_two_levels_is_refused(tmp_path):
    lock_suite(tmp_path, expect=[])
    base = write_run(tmp_path, "base")
    copy = shutil.copytree(base, tmp_path / "copy")
    with pytest.raises(prereg.InputError, match="the same file"):
        prereg.import_results(tmp_path, "model=base", base, "model=tuned", copy)
    for path in copy.glob("samples*"):
        path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    with pytest.raises(prereg.InputError, match="identical results from one model"):
        prereg.import_results(tmp_path, "model=base", base, "model=tuned", copy)


def test_two_models_may_tie_on_every_item(tmp_path):
    lock_suite(tmp_path)
    write_run(tmp_path, "base"), write_run(tmp_path, "tuned", scores_of="base")
    prereg.import_results(tmp_path, tmp_path / "logs")
    assert prereg.verdict(tmp_path).cells[0].estimate == 0


OTHER_QUESTION = {"question": "Which color has the art sample number 77?"}
OTHER_CHOICES, OTHER_ANSWER = {"choices": ["red", "green", "teal"]}, {"answer": 0}


@pytest.mark.parametrize(
    ("build_item", "edit"),
    [
        (select_question, OTHER_QUESTION),
        (lambda d: {"question": f"  {d['question'].upper()}"}, OTHER_QUESTION),
        (lambda d: {"doc.question": d["question"]}, OTHER_QUESTION),
        (
            lambda d: {"wording": d["question"], "note": f"Added for {d['question']}"},
            OTHER_QUESTION,
        ),
        (lambda d: {"choices": d["choices"][::-1]}, OTHER_CHOICES),
        (lambda d: {"choices": "|".join(d["choices"])}, OTHER_CHOICES),
        (lambda d: {"target": d["answer"]}, OTHER_ANSWER),
        (lambda d: {"target": "ABC"[d["answer"]]}, OTHER_ANSWER),
        (lambda d: {"answer": d["choices"][d["answer"]]}, OTHER_ANSWER),
    ],
)
def test_each_row_is_compared_with_its_locked_item(tmp_path, build_item, edit):
    lock_suite(tmp_path, build_item=build_item)
    documents = logs.build_documents("art", ITEM_COUNTS["art"])
    documents[7] |= edit
    base = write_run(tmp_path, "base")
    edited = write_run(tmp_path / "edited", "tuned", documents={"art": documents})
    with pytest.raises(prereg.InputError, match=r'line 8: .* of the item "art/7"'):
        prereg.import_results(tmp_path, base, edited)
    prereg.import_results(tmp_path, base, write_run(tmp_path, "tuned"))
    assert prereg.status(tmp_path).attempts[0].state == "sealed"


def test_import_and_audit_count_supplied_and_missing_rows(tmp_path):
    lock_suite(tmp_path, missing={"fill": 0})
    write_run(tmp_path, "base")
    next(write_run(tmp_path, "tuned").glob("samples_art*")).unlink()
    for line in (f"prereg import {tmp_path} {tmp_path / 'logs'}", f"verify-ledger {tmp_path}"):
        assert "140 rows supplied and 20 missing" in run_command(line)[1]


def test_the_directories_of_models_with_relative_paths_are_not_hidden(tmp_path):
    lock_suite(tmp_path)
    write_run(tmp_path, "base").rename(tmp_path / "logs/.__base")
    shutil.copytree(write_run(tmp_path, "tuned"), tmp_path / "logs/.backup")
    (tmp_path / "logs/tuned").rename(tmp_path / "logs/..__tuned")
    assert prereg.import_results(tmp_path, tmp_path / "logs").attempts[0].rows == 160


def test_a_directory_without_results_is_refused(tmp_path):
    lock_suite(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(prereg.InputError, match="no log or table below it"):
        prereg.import_results(tmp_path, tmp_path / "empty")
