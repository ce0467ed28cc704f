"""Custom tasks that pass lists, arrays and strings where the interface documents tuples."""

import pytest

import prereg
from tests.support import studies
from tests.support.plain_model import PlainModel

TASK = """
import numpy as np
import prereg

class Custom(prereg.Task):
    def stages(self):
        return [
            prereg.Stage(
                name="rows",
                measures=("score",),
                requests=lambda *_: [{request}],
                measure=lambda row, readings, context: dict(score={measure}),
            )
        ]
"""


def run_task(study, model, request, measure):
    (study / "task.py").write_text(TASK.format(request=request, measure=measure))
    studies.write_lines(study / "items.jsonl", [{"id": n, "text": f"Item {n}"} for n in range(4)])
    run = {"task": "task.py", "model": {"name": str(model)}, "items": {"path": "items.jsonl"}}
    studies.write_single_run_plan(study, run, "score")
    return prereg.rows(studies.lock_and_run_study(study)).score.tolist()


def test_lists_and_arrays_give_the_numbers_of_tuples(tmp_path, tiny_model):
    request = (
        "prereg.Request(np.array([0, 41, 42]), [[43, 44]], prereg.Generation(2, [1], ['END']), "
        "prereg.Edit([1], [[0.5] * 32]), watch=[5], capture=[1])"
    )
    scores = run_task(tmp_path, tiny_model, request, "readings[0].sequences[0].log_prob")
    ids = [0, 41, 42, 43, 44]
    expected = sum(PlainModel(tiny_model).compute_log_probs(ids[:3], ids, {1: 0.5}))
    assert scores == pytest.approx([expected] * 4, abs=1e-3)


def test_one_string_is_one_stop_text(tmp_path, tiny_model):
    model = PlainModel(tiny_model)
    stop_text = model.tokenizer.decode(model.generate([0, 41], 2)) + "END"
    request = f"prereg.Request((0, 41), generate=prereg.Generation(6, stop_texts={stop_text!a}))"
    assert run_task(tmp_path, tiny_model, request, "len(readings[0].sequences[0].ids)") == [6] * 4


@pytest.mark.parametrize("measure", ["'yes'", "np.ones(2)"])
def test_a_measure_that_is_no_number_is_named(tmp_path, tiny_model, measure):
    with pytest.raises(prereg.InputError, match=r'item "0".*expected a number or None'):
        run_task(tmp_path, tiny_model, "prereg.Request((0,))", measure)
