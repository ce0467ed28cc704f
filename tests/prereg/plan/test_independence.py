from unittest import mock

import pandas as pd
import pytest

import prereg
from prereg.plan import compiler, splits
from tests.support.studies import write_compare_study, write_csv, write_plan, write_single_run_plan

TASK = """
import prereg

class FitAndTest(prereg.Task):
    schema = {"fit": {"$ref": "#/$defs/fit"}}

    def stages(self):
        return [
            prereg.Stage(name="training", role="fit"),
            prereg.Stage(
                name="testing", role="test", measures=("one",), measure=lambda *_: {"one": 1}
            ),
        ]
"""


def write_paired_plan(study, questions, other_questions, **other_columns):
    runs = {}
    for name, columns in (("a", {"q": questions}), ("b", {"q": other_questions, **other_columns})):
        pd.DataFrame(columns).to_csv(study / f"{name}.csv", index=False)
        items = {"path": f"{name}.csv", "id": "row"}
        runs[name] = {"task": "import", "items": items, "measures": ["score"]}
    test = {"name": "gain", "measure": "score", "where": {"run": "b"}, "minus": {"run": "a"}}
    family = {"run": ["a", "b"], "tests": [test]}
    write_plan(study, {"prereg": 1, "runs": runs, "families": {"primary": family}})


def test_row_numbers_pair_only_the_same_questions(tmp_path):
    questions, other = (
        [f"What {verb} {n}?" for n in range(12)] for verb in ("follows", "precedes")
    )
    for unrelated in (other, questions[::-1]):
        write_paired_plan(tmp_path, questions, unrelated)
        with pytest.raises(prereg.InputError, match='by row number, but the item "0"'):
            prereg.lock(tmp_path)
    write_paired_plan(tmp_path, questions, [f"Q: {question}" for question in questions])
    assert prereg.check(tmp_path).cells[0].n == 12
    write_paired_plan(tmp_path, questions, other, original=questions)
    assert prereg.check(tmp_path).cells[0].n == 12


def write_task_plan(study, model, **keys):
    write_compare_study(study)
    (study / "task.py").write_text(TASK)
    items = {"path": "items.csv", "id": "item"}
    run = {"task": "task.py", "model": {"name": str(model)}, "items": items, **keys}
    plan = write_single_run_plan(study, run, "one")
    write_plan(study, plan | {"gates": {"g": {"families": "any", "require": ["estimate > 0"]}}})


def test_a_custom_task_must_split_its_fit_and_test_items(tmp_path, tiny_model):
    write_task_plan(tmp_path, tiny_model)
    with pytest.raises(prereg.InputError, match="nothing splits the items"):
        prereg.lock(tmp_path)
    write_task_plan(tmp_path, tiny_model, fit={"share": 0.5})
    prereg.lock(tmp_path)
    prereg.run(tmp_path)
    fit_ids, test_ids = (
        set(prereg.rows(tmp_path, stage).item) for stage in ("training", "testing")
    )
    assert (len(fit_ids), len(test_ids), fit_ids & test_ids) == (24, 24, set())
    (gate,) = prereg.verdict(tmp_path).gates
    assert (gate.verdict, gate.standing, gate.provenance) == ("pass", "confirmatory", "harness")


def test_an_unsplit_task_that_is_locked_already_runs_and_is_exploratory(tmp_path, tiny_model):
    write_task_plan(tmp_path, tiny_model)
    with mock.patch.object(compiler, "check_independence"):
        prereg.lock(tmp_path)
    prereg.run(tmp_path)
    assert "fits on the items that it tests" in prereg.verdict(tmp_path).gates[0].why


def test_a_locked_split_is_kept_when_a_later_release_finds_more_duplicates(tmp_path):
    write_compare_study(tmp_path, pilot=0.25)
    pilot_id = prereg.pilot(tmp_path).items["eval"][0]
    items = pd.read_csv(tmp_path / "items.csv")
    held_out = items.index[~items.item.isin(prereg.pilot(tmp_path).items["eval"])][0]
    items.loc[held_out, "text"] = items.text[items.item == pilot_id].item() + "!"
    write_csv(tmp_path / "items.csv", items.to_dict("records"))
    assert prereg.check(tmp_path).runs[0].set_aside == 13
    with mock.patch.object(splits, "find_set_aside_items", lambda table, file, pilot, *_: pilot):
        digest = prereg.lock(tmp_path).lock
    assert prereg.lock(tmp_path).lock == digest
