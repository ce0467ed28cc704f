import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.metrics import cohen_kappa_score

import prereg
from harness.tasks.text import split_sentences
from tests.support import studies
from tests.support.checkpoints import update_config
from tests.support.tiny_models import save_model_of_few_words


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_models):
    def edit(plan):
        plan["runs"]["paragraphs"] |= {"eligible": "all", "max_tokens": 40, "fit": {"share": 0.2}}

    directory = tmp_path_factory.mktemp("long-form")
    words = (" is", " the", " of", " capital", " The", ".", "</s>")
    restricted_model = save_model_of_few_words(directory / "model", tiny_models["135M"], *words)
    studies.write_template_study(
        directory, "long-form", tiny_models | {"135M": restricted_model}, 60, edit
    )
    return studies.lock_and_run_study(directory)


def test_shares_are_those_of_the_judge_on_each_claim(study, tiny_models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models["mnli"])
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_models["mnli"])
    items = {item["id"]: item for item in studies.read_lines(study / "conflicts.jsonl")}
    rows = prereg.rows(study, "responses").join(prereg.rows(study, "claims").filter(like="_"))

    @torch.no_grad()
    def is_entailed(passage, claim):
        return judge(tokenizer(passage, claim, return_tensors="pt").input_ids).logits.argmax() == 0

    for row in rows[rows.valid == 1].head(30).itertuples():
        claims = [s for s in split_sentences(row.response.split("\n\n")[0]) if len(s.split()) > 2]
        pairs = [
            [is_entailed(items[row.item][side], claim) for side in ("conflict", "congruent")]
            for claim in claims[: int(row.claims)]
        ]
        assert row.context_share == pytest.approx(np.mean([a and not b for a, b in pairs]))
        assert row.parametric_share == pytest.approx(np.mean([b and not a for a, b in pairs]))
        assert row.mixed_share == pytest.approx(np.mean([a and b for a, b in pairs]))
    assert rows.context_share.max() > 0
    assert set(rows.valid) == {0, 1}
    assert list(rows.in_cohort) == list(rows.groupby("item", observed=True).valid.transform("min"))


def test_labels_imported_later_correct_the_judge_and_give_its_kappa(study):
    assert studies.get_gate_verdicts(study)["judge_agrees",] == "not_run"
    rows = prereg.rows(study, "claims")
    noise = np.random.default_rng(0).integers(0, 4, len(rows))
    labels = rows.assign(label=np.where(np.arange(len(rows)) % 4, rows.attribution, noise))
    labels["label"] = labels.label.where(rows.attribution.notna())
    relations = {
        item["id"]: item["relation"] for item in studies.read_lines(study / "conflicts.jsonl")
    }
    drawn = prereg.lock(study).labelled["labels"]["label"]
    labels = labels[labels.item.map(relations).isin(drawn)]
    labels["labelled_share"] = np.where(labels.dose == -1, 0.75, 0.5)
    grid = pd.MultiIndex.from_product([relations, [-1, 0, 1]], names=["item", "dose"])
    every_row = labels.set_index(["item", "dose"])[["label", "labelled_share"]].reindex(grid)
    prereg.import_results(study, every_row, run="labels")
    cells = {(cell.family, cell.test): cell for cell in prereg.verdict(study).cells}
    # The labels differ by 0.25 in every item, whatever the judge says.
    assert cells["corrected_shares", "toward_context"].estimate == pytest.approx(0.25)
    assert abs(cells["shares", "toward_context"].estimate) < 0.1
    cell = cells["agreement", "kappa"]
    # A response with no claim is category 4, so no row is removed and the gate can pass.
    labels = labels.fillna({"attribution": 4, "label": 4})
    assert cell.missing_rows > 0
    assert cell.worst_case is None
    kappas = [cohen_kappa_score(g.attribution, g.label) for _, g in labels.groupby("dose")]
    assert cell.estimate == pytest.approx(np.mean(kappas))
    audit = prereg.verify_ledger(study, replay=12)
    assert (audit.exit_status, audit.left_to_replay) == (0, [])


def test_a_judge_without_an_entailment_class_is_refused(tmp_path, tiny_models):
    judge = shutil.copytree(tiny_models["mnli"], tmp_path / "judge")
    update_config(judge, id2label=dict(enumerate("abc")), label2id={"a": 0, "b": 1, "c": 2})
    models = tiny_models | {"mnli": judge}
    studies.write_template_study(tmp_path / "study", "long-form", models)
    with pytest.raises(prereg.InputError, match='no class "entailment"'):
        studies.lock_and_run_study(tmp_path / "study")


def test_a_passage_too_long_for_the_judge_costs_no_attempt(tmp_path, tiny_models):
    studies.write_template_study(
        tmp_path,
        "long-form",
        tiny_models,
        edit=lambda p: p["runs"]["paragraphs"].update(max_tokens=510),
    )
    with pytest.raises(prereg.InputError, match="may not fit"):
        studies.lock_and_run_study(tmp_path)
    assert not prereg.status(tmp_path).attempts
