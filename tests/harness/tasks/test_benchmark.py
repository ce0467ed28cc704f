import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import prereg
from tests.support import studies
from tests.support.checkpoints import rewrite_weights
from tests.support.plain_model import PlainModel
from tests.support.tiny_models import save_model_of_few_words, save_tiny_adapter

LOGS = Path(__file__).parents[2] / "fixtures/lm-eval"
FILTERS = {"first_word": {"pattern": r"(\w+)"}, "last_word": {"pattern": r"(\w+)", "take": "last"}}


def run_benchmark(study, model, items, **settings):
    studies.write_lines(study / "quiz.jsonl", items)
    run = {"task": "benchmark", "model": {"name": str(model)}, "items": {"path": "quiz.jsonl"}}
    factors = ["model"] if "choices" in settings else ["model", "filter"]
    averaging = {"average_over": ["sample"]} if "samples" in settings else {}
    studies.write_single_run_plan(
        study, run | {"chat": False} | settings, "correct", for_each=factors, **averaging
    )
    return prereg.rows(studies.lock_and_run_study(study))


def test_scores_and_imports_agree_with_a_log_that_lm_eval_wrote(tmp_path):
    (log,), (summary,) = LOGS.glob("samples_*"), LOGS.glob("results_*")
    samples = pd.DataFrame(studies.read_lines(log))
    items = list(samples.drop_duplicates("doc_id").doc)
    settings = {"max_tokens": 16, "until": ["\n", "."], "filters": FILTERS}
    rows = run_benchmark(
        tmp_path / "harness", "HuggingFaceTB/SmolLM2-135M-Instruct", items, **settings
    )
    expected = samples.sort_values(["doc_id", "filter"])
    assert list(rows.correct) == list(expected.exact_match)
    assert [text.split(".")[0].split("\n")[0] for text in rows.response] == [
        r[0][0] for r in expected.resps
    ]

    imported = {
        "task": "import",
        "items": {"path": "harness/quiz.jsonl"},
        "measures": ["exact_match"],
    }
    studies.write_single_run_plan(
        tmp_path, imported | {"factors": {"filter": [*FILTERS]}}, "exact_match", for_each="filter"
    )
    prereg.lock(tmp_path)
    prereg.import_results(tmp_path, log)
    means = json.loads(summary.read_text())["results"]["quiz"]
    actual = [(cell.n, cell.estimate) for cell in prereg.verdict(tmp_path).cells]
    assert actual == [(15, pytest.approx(means[f"exact_match,{name}"])) for name in FILTERS]


@pytest.mark.parametrize(("answer_is", "answer"), [("text", "Rome"), ("index", 1), ("letter", "B")])
def test_choices_are_scored_with_and_without_an_adapter(tmp_path, tiny_model, answer_is, answer):
    options, adapter = (
        {"a": "is", "b": "Rome", "c": "the sea"},
        save_tiny_adapter(tmp_path / "lora", tiny_model),
    )
    items = [
        {"id": n, "question": "Which? " * n + "Yes.", "answer": answer, **options} for n in range(8)
    ]
    rows = run_benchmark(
        tmp_path,
        tiny_model,
        items,
        choices=[*options],
        answer_is=answer_is,
        adapters={"lora": {"name": str(adapter)}},
        compare={"base": {}, "tuned": {"adapter": "lora"}},
    )
    models = {"base": PlainModel(tiny_model), "tuned": PlainModel(tiny_model, adapter)}
    for row in rows.itertuples():
        model, text = models[row.model], f"Question: {items[int(row.item)]['question']}\nAnswer:"
        scores = np.array(
            [
                sum(model.compute_log_probs(model.encode(text), model.encode(f"{text} {o}")))
                for o in options.values()
            ]
        )
        assert row.log_prob == pytest.approx(scores[1], abs=1e-3)
        assert row.correct == (scores.argmax() == 1)
        assert row.correct_normalised == ((scores / [2, 4, 7]).argmax() == 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"choices": "options"}, 'item "1": the answer "1" must be exactly one of'),
        ({"filters": {"any": {"pattern": "("}}}, "is invalid"),
        ({"compare": {"b": {"adapter": "absent"}}}, 'needs the adapter "absent"'),
        ({"compare": {"b": {"model": "absent"}}}, "needs `models"),
        ({"samples": 2}, "Set `temperature` above 0"),
        ({"choices": "options", "temperature": 1}, "`temperature` applies to generated answers"),
        ({"choice_separator": ""}, "applies to choices"),
    ],
)
def test_invalid_settings_are_named(tmp_path, tiny_model, settings, message):
    items = [{"id": 1, "question": "Why?", "options": ["yes", "no"], "answer": 1}]
    with pytest.raises(prereg.InputError, match=message):
        run_benchmark(tmp_path, tiny_model, items, **settings)


def test_a_tie_with_an_incorrect_choice_scores_zero_in_either_order(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    rewrite_weights(
        model / "model.safetensors", lambda w: w | {"lm_head.weight": 0 * w["lm_head.weight"]}
    )
    orders = [["is", "of"], ["of", "is"]] * 2
    items = [
        {"id": index, "question": f"Item {index}?", "options": order, "answer": "is"}
        for index, order in enumerate(orders)
    ]
    rows = run_benchmark(tmp_path, model, items, choices="options")
    assert rows.correct.tolist() == rows.correct_normalised.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([4, 4.5, 44, 40], [1, 0, 0, 0]),
        (["4.0", " 4\n", "04", "four"], [1, 1, 0, 0]),
        (["4", ["four", 4], "[4]", ["four"]], [1, 1, 0, 0]),
    ],
)
def test_numeric_answers_compare_by_value(tmp_path, tiny_model, answers, expected):
    model = save_model_of_few_words(tmp_path / "model", tiny_model, "4", "x")
    items = [{"id": n, "question": f"Item {n}?", "answer": a} for n, a in enumerate(answers)]
    rows = run_benchmark(tmp_path, model, items, max_tokens=24, filters={"digit": {"pattern": "4"}})
    assert rows.response.str.contains("4").all()
    assert rows.correct.tolist() == expected


def test_fields_and_the_choice_separator_reach_the_model_verbatim(tmp_path, tiny_model):
    items = [
        {"id": n, "code": f"  f({n}):\n", "size": size, "options": [4, 2.5], "answer": 4.0}
        for n, size in enumerate([1, 2.5, 3.0])
    ]
    settings = {"prompt": "{code}{=code} {size}", "choices": "options", "choice_separator": "="}
    rows, model = run_benchmark(tmp_path, tiny_model, items, **settings), PlainModel(tiny_model)
    prompts = [f"{item['code']}{{code}} {item['size']}" for item in items]
    expected = [
        sum(model.compute_log_probs(model.encode(p), model.encode(f"{p}=4"))) for p in prompts
    ]
    assert rows.log_prob.tolist() == pytest.approx(expected, abs=1e-3)


def test_samples_differ_from_each_other_but_not_between_filters_or_batches(tmp_path, tiny_model):
    items = [{"id": n, "question": f"Item {n}?", "answer": "is"} for n in range(4)]
    settings = {"temperature": 1.5, "top_p": 0.9, "samples": 3, "max_tokens": 6, "filters": FILTERS}
    rows = run_benchmark(tmp_path / "default", tiny_model, items, **settings)
    rebatched = run_benchmark(tmp_path / "rebatched", tiny_model, items, batch_rows=5, **settings)
    assert rows.response.tolist() == rebatched.response.tolist()
    assert rows.groupby(["item", "sample"], observed=True).response.nunique().eq(1).all()
    assert rows.response.nunique() == 4 * 3
    assert prereg.verify_ledger(tmp_path / "default", replay="all").levels["replayed"] == "shown"
