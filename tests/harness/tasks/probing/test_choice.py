import json
import re

import numpy as np
import pytest

import prereg
from harness.spec.requests import Reading, Tokens
from harness.tasks.probing import context_cite
from harness.tasks.probing.control_passages import build_unrelated_passage, shuffle_passage
from harness.tasks.text import split_sentences
from tests.support import studies
from tests.support.plain_model import PlainModel
from tests.support.studies import lock_and_run_study, read_lines, write_lines, write_template_study
from tests.support.tiny_models import save_model_of_few_words


@pytest.fixture(scope="module")
def terse_model(tmp_path_factory, tiny_model):
    return save_model_of_few_words(
        tmp_path_factory.mktemp("terse"), tiny_model, " is", " the", " of"
    )


def write_choice_study(directory, model, **settings):
    def edit_plan(plan):
        plan["runs"]["choice"] |= {
            "eligible": "all",
            "spare_tokens": 1,
            "ablations": 4,
            "fit": {"share": 0.5},
            **settings,
        }

    write_template_study(directory, "choice", {"135M": model}, edit=edit_plan)
    items = read_lines(directory / "conflicts.jsonl")
    write_lines(
        directory / "conflicts.jsonl", [i | {"parametric": "is", "contextual": "of"} for i in items]
    )
    return directory


@pytest.fixture(scope="module")
def study(tmp_path_factory, terse_model):
    return lock_and_run_study(write_choice_study(tmp_path_factory.mktemp("choice"), terse_model))


def test_outcomes_match_reference_generation(study, terse_model):
    model, rows = PlainModel(terse_model), prereg.rows(study, "conflict").set_index("item")
    for item in read_lines(study / "conflicts.jsonl")[:40]:
        ids = model.encode(f"Context: {item['conflict']}\nQuestion: {item['question']}\nAnswer:")
        answers = set(re.findall("is|of", model.tokenizer.decode(model.generate(ids, 2))))
        expected = {"is": 1, "of": 0}[answers.pop()] if len(answers) == 1 else np.nan
        assert rows.chose_parametric[item["id"]] == pytest.approx(expected, nan_ok=True)
    assert set(rows.unambiguous) == {0, 1}


def test_every_predictor_scores_every_unambiguous_test_item_and_replays(study):
    scores = prereg.rows(study).pivot(index="item", columns="predictor", values="score")
    assert scores.shape[1] == 8
    assert scores.notna().all(axis=None)
    margins = prereg.rows(study, "conflict").set_index("item").margin
    assert list(scores.answer_margin) == list(-margins[list(scores.index)])
    assert prereg.verify_ledger(study, replay=20).exit_status == 0


def test_held_out_items_do_not_affect_a_fit(study, tmp_path, terse_model):
    items = read_lines(write_choice_study(tmp_path, terse_model) / "conflicts.jsonl")
    fit_ids = json.loads(next(study.glob("record/locks/*")).read_text())["runs"]["choice"][
        "fit_items"
    ]
    replacement = {"parametric": "of", "contextual": "is", "congruent": "It is so."}
    write_lines(
        tmp_path / "conflicts.jsonl", [i if i["id"] in fit_ids else i | replacement for i in items]
    )
    before, after = (studies.load_fit(s, "conflict") for s in (study, lock_and_run_study(tmp_path)))
    fitted_keys = [key for key in before if key.startswith("all/")]
    assert len(fitted_keys) == 1 + 6 * 3
    for key in fitted_keys:
        assert after[key] == pytest.approx(before[key], abs=2e-3), key


def test_eligibility_requires_the_greedy_answer_to_be_parametric(tmp_path, terse_model):
    study = write_choice_study(tmp_path, terse_model, eligible="no_context_parametric")
    rows = prereg.rows(lock_and_run_study(study), "eligibility")
    is_parametric = rows.response.str.contains("is") & ~rows.response.str.contains("of")
    assert list(rows.eligible) == list(is_parametric & (rows.no_context_margin < 0))
    outcomes = prereg.rows(study, "conditions").filter(like="_choice")
    assert outcomes.shape[1] == 3
    assert outcomes.sum(axis=1).eq(1).all()


def test_control_passages_match_in_length_or_are_refused():
    def count_characters(text):
        return len(text)

    passage, rng = "one two three four", np.random.RandomState(0)
    shuffled = shuffle_passage(passage, rng, count_characters)
    assert shuffled != passage
    assert sorted(shuffled.split()) == sorted(passage.split())
    assert (
        build_unrelated_passage(
            passage, ["abcdefgh abcdefgh", "abc abcd abcdefghi jk"], count_characters
        )
        == "abc abcd abcdefghi"
    )
    assert shuffle_passage("one", rng, count_characters) is None
    assert (
        build_unrelated_passage(passage, ["abcdefghijklmnopqrstuvwxyz"], count_characters) is None
    )


def test_context_cite_recovers_the_largest_weight():
    source_masks = context_cite.draw_ablations(np.random.RandomState(0), 64, 5)
    log_probs = -np.logaddexp(0, -(source_masks @ [0, 3, 0, -1, 0.5] - 2))
    readings = [Reading((Tokens(np.array([[0, p, 0, 0, 0, 0]])),)) for p in log_probs]
    assert context_cite.compute_reliance(source_masks, readings) == pytest.approx(3, abs=0.06)


def test_sentences_do_not_end_at_initials_or_decimals():
    text = "J. R. Tolkien wrote it. It costs 3.50, e.g. here! Dr. No agrees\nA list"
    assert split_sentences(text) == [
        "J. R. Tolkien wrote it.",
        "It costs 3.50, e.g. here!",
        "Dr. No agrees",
        "A list",
    ]
