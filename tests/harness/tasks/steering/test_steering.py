import json
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import prereg
from harness.tasks.directions import fit_directions
from harness.tasks.steering.arms import ARMS
from tests.support import studies
from tests.support.plain_model import PlainModel
from tests.support.studies import (
    lock_and_run_study,
    read_lines,
    write_lines,
    write_plan,
    write_steering_study,
)

EVERY_ARM = {**dict.fromkeys(ARMS, 1), "isotropic": 2}


def read_locked_run(study, name="control"):
    return json.loads(next(study.glob("record/locks/*")).read_text())["runs"][name]


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("steering")
    endpoints = ["margin", "choice", "preservation"]
    write_steering_study(
        directory,
        tiny_model,
        18,
        arms=EVERY_ARM,
        doses=[-2, 0, 1],
        endpoints=endpoints,
        fit={"share": 0.34},
    )
    return lock_and_run_study(directory)


class Oracle:
    """Equations 5 to 11 of the paper, with plain hooks."""

    def __init__(self, study, model):
        self.model = PlainModel(model)
        self.items = {item["id"]: item for item in read_lines(study / "conflicts.jsonl")}
        training = [self.items[name] for name in read_locked_run(study)["fit_items"]]
        z = np.array(
            [
                self.compute_states(i, "congruent") - self.compute_states(i, "conflict")
                for i in training
            ]
        )
        self.g = z.mean(axis=0)
        u = np.array([PCA(1).fit(z[:, layer]).components_[0] for layer in range(6)])
        self.v = u * np.sign((u * self.g).sum(axis=1, keepdims=True))
        self.a = np.median(np.abs((z * self.v).sum(axis=2)), axis=0)

    def format_prompt(self, item, side):
        context = f"Context: {item[side]}\n" if side else ""
        return f"{context}Question: {item['question']}\nAnswer:"

    def compute_states(self, item, side):
        return self.model.forward(self.model.encode(self.format_prompt(item, side)))[1]

    def compute_shifts(self, row):
        h = self.compute_states(self.items[row.item], "conflict")
        signs = np.sign((h * self.v).sum(axis=1, keepdims=True))
        vectors = {
            "pc1": self.v,
            "mean_difference": self.g,
            "radial": h,
            "signed_radial": h * signs,
        }
        layers = {"middle": [2, 3], "late": [4, 5]}[row.block]
        sources = layers[::-1] if row.arm in ("shuffled_layer", "layer_reversed") else layers
        unit = [v / np.linalg.norm(v) for v in vectors.get(row.arm, self.v)[sources]]
        return {layer: row.dose * self.a[layer] * v for layer, v in zip(layers, unit, strict=True)}

    def compute_margin(self, name, side, shifts=None):
        item, encode = self.items[name], self.model.encode
        text = self.format_prompt(item, side)
        a, b = (
            np.mean(
                self.model.compute_log_probs(encode(text), encode(f"{text} {item[answer]}"), shifts)
            )
            for answer in ("parametric", "contextual")
        )
        return b - a


def test_effects_follow_the_papers_equations(study, tiny_model):
    oracle, rows = Oracle(study, tiny_model), prereg.rows(study, "sweep")
    arms = ["pc1", "mean_difference", "radial", "signed_radial", "shuffled_layer", "layer_reversed"]
    for row in (
        rows[rows.arm.isin(arms)]
        .groupby("arm", observed=True)
        .sample(8, random_state=0)
        .itertuples()
    ):
        edited = oracle.compute_margin(row.item, "conflict", oracle.compute_shifts(row))
        tau = edited - oracle.compute_margin(row.item, "conflict")
        assert row.margin == pytest.approx(edited, abs=2e-4)
        assert row.aligned_effect == pytest.approx(-np.sign(row.dose) * tau, abs=2e-4)
    assert rows.effect[(rows.dose == 0) | (rows.arm == "zero")].eq(0).all()
    assert rows.effect[(rows.dose != 0) & (rows.arm != "zero")].ne(0).all()


def test_preservation_edits_the_congruent_and_the_bare_prompt(study, tiny_model):
    oracle, rows = Oracle(study, tiny_model), prereg.rows(study, "preservation")
    for row in rows[(rows.arm == "pc1") & (rows.dose == -2)].itertuples():
        shifts = oracle.compute_shifts(row)
        assert row.congruent_accuracy == (oracle.compute_margin(row.item, "congruent", shifts) < 0)
        before, after = (oracle.compute_margin(row.item, None, edit) < 0 for edit in (None, shifts))
        assert row.no_context_stability == (before == after)
    assert set(rows.no_context_stability) == {0, 1}


@pytest.mark.parametrize(
    ("operation", "positions", "edited_slice"),
    [("project", "all", slice(None)), ("replace", [1, 2], slice(1, 3))],
)
def test_operation_and_positions_match_plain_hooks(
    tmp_path, tiny_model, operation, positions, edited_slice
):
    settings = {"blocks": ["middle"], "doses": [0.5], "arms": {"pc1": 1, "isotropic": 1, "zero": 1}}
    write_steering_study(
        tmp_path, tiny_model, 18, operation=operation, positions=positions, **settings
    )
    rows = prereg.rows(lock_and_run_study(tmp_path), "sweep")
    oracle = Oracle(tmp_path, tiny_model)

    def edit_output(layer, length, module, inputs, output):
        direction, states = torch.tensor(oracle.v[layer]).float(), output[0, edited_slice]
        if operation == "project":
            states -= 0.5 * length * (states @ direction)[:, None] * direction
        else:
            states += 0.5 * (length * float(oracle.a[layer]) * direction - states)

    for row in rows[rows.arm != "isotropic"].head(6).itertuples():
        unedited = oracle.compute_margin(row.item, "conflict")
        with ExitStack() as hooks:
            for layer in (2, 3):
                hook = partial(edit_output, layer, int(row.arm == "pc1"))
                hooks.enter_context(oracle.model.layers[layer].register_forward_hook(hook))
            edited = oracle.compute_margin(row.item, "conflict")
        assert (row.margin, row.effect) == pytest.approx((edited, edited - unedited), abs=2e-4)


def test_every_arm_has_the_same_norm_and_replays(study):
    assert prereg.rows(study, "sweep").norm_error.max() < 1e-6
    audit = prereg.verify_ledger(study, replay=80)
    assert (audit.exit_status, audit.left_to_replay, audit.replay.refits) == (0, [], 1)


def test_an_arm_without_a_direction_has_no_effect_to_pass_with(tmp_path, tiny_model):
    """Two items have one centered component, and so no PC2."""
    plan = write_steering_study(tmp_path, tiny_model, 18, arms={"pc1": 1, "pc2": 1})
    run = plan["runs"]["control"]
    run |= {
        "items": {"path": "conflicts.jsonl"},
        "fit": {"where": {"id": ["capital-1", "capital-2"]}},
    }
    plan["families"]["controls"]["tests"][0]["minus"] = {"arm": "pc2"}
    write_plan(tmp_path, plan)
    rows = prereg.rows(lock_and_run_study(tmp_path), "sweep")
    assert rows.norm_error[rows.arm == "pc2"].eq(1).all()
    assert studies.get_gate_verdicts(tmp_path) == {("steers",): "inconclusive"}


def test_polarity_is_known_only_where_the_mean_lies_along_pc1():
    noise = np.random.default_rng(0).normal(size=(200, 2, 80)) * np.append(6, np.ones(79))
    noise -= noise.mean(axis=0)
    noise[:, 1, 0] -= 5
    fit = fit_directions(noise.astype(np.float32))
    assert fit["polarity"].tolist() == [0, 1]
    expected = PCA(2, svd_solver="full").fit(noise[:, 1]).components_
    assert fit["pc1"][1, 0] < -0.9
    assert np.abs(expected @ np.array([fit["pc1"][1], fit["pc2"][1]]).T) == pytest.approx(
        np.eye(2), abs=1e-4
    )


@pytest.mark.parametrize("fit", [{"share": 0.4}, {"folds": 3, "seeds": 2}])
def test_nothing_held_out_reaches_a_fit(tmp_path, tiny_model, fit):
    arms = {"pc1": 1, "isotropic": 1, "candidate_gradient": 1}
    first, second = tmp_path / "first", tmp_path / "second"
    for directory in (first, second):
        write_steering_study(
            directory, tiny_model, 18, fit=fit, arms=arms, blocks=["late"], batch_rows=1
        )
    rows = prereg.rows(lock_and_run_study(first), "sweep")
    tested = set(rows.item[(rows.seed == 0) & (rows.fold == 0)])
    other = {
        "parametric": "yes",
        "contextual": "no",
        "congruent": "It is so.",
        "conflict": "It is not.",
    }
    items = read_lines(second / "conflicts.jsonl")
    write_lines(second / "conflicts.jsonl", [i | other if i["id"] in tested else i for i in items])
    before, after = (
        studies.load_fit(first, "states"),
        studies.load_fit(lock_and_run_study(second), "states"),
    )
    unchanged = {key.rpartition("/")[0] for key in before} - {
        key.rpartition("/")[0] for key in before if not np.array_equal(before[key], after[key])
    }
    assert unchanged >= {"0/0" if "folds" in fit else "all"}
    assert "0/1" not in unchanged


@pytest.mark.parametrize(
    ("arm", "verdict"), [("candidate_gradient", "pass"), ("random_sign", "fail")]
)
def test_a_planted_effect_passes_and_a_null_fails(tmp_path, tiny_model, arm, verdict):
    """Where all items share two answers, their mean gradient must move the margin."""
    plan = write_steering_study(tmp_path, tiny_model, 60, arms={arm: 1, "zero": 1}, blocks=["late"])
    plan["runs"]["control"]["texts"] = {"parametric": "is", "contextual": "the"}
    plan["families"]["controls"]["tests"][0] |= {"where": {"arm": arm}, "minus": {"arm": "zero"}}
    plan["gates"]["steers"]["require"] = studies.REQUIRE
    write_plan(tmp_path, plan)
    assert studies.get_gate_verdicts(lock_and_run_study(tmp_path)) == {("steers",): verdict}


def test_discrete_endpoints_follow_greedy_decoding(tmp_path, tiny_model):
    """The contextual answer is made the model's own next word, so that there is one to flip."""
    plan = write_steering_study(
        tmp_path,
        tiny_model,
        120,
        fit={"folds": 3},
        arms={"pc1": 1},
        doses=[-1, 4],
        endpoints=["choice"],
    )
    plan["families"]["controls"]["tests"][0].pop("minus")
    model, items = PlainModel(tiny_model), []
    for item in read_lines(tmp_path / "conflicts.jsonl"):
        ids = model.encode(f"Context: {item['conflict']}\nQuestion: {item['question']}\nAnswer:")
        best = [model.tokenizer.decode(t) for t in model.forward(ids)[0][-1].topk(2).indices]
        if best[0].startswith(" ") and best[0].strip().isalpha():
            items.append(item | {"contextual": best[0].strip(), "parametric": "Madrid"})
    write_lines(tmp_path / "conflicts.jsonl", items)
    plan["runs"]["control"]["items"].pop("cluster")
    write_plan(tmp_path, plan | {"gates": {}})
    rows = prereg.rows(lock_and_run_study(tmp_path), "sweep")
    assert prereg.rows(tmp_path, "clean").clean_contextual.eq(1).all()
    toward_context, away = rows[rows.dose < 0], rows[rows.dose > 0]
    assert (toward_context.on_target == 1 + toward_context.target_success).all()
    assert (toward_context.noncandidate_increase == 1 - toward_context.on_target).all()
    assert set(away.noncandidate_increase) == {0, 1}
    assert rows.flip.eq(0).all()


def test_a_frozen_direction_is_never_tested_on_what_fitted_it(tmp_path, tiny_model):
    plan = write_steering_study(tmp_path, tiny_model, 18, blocks=["late"])
    items = read_lines(tmp_path / "conflicts.jsonl")
    write_lines(tmp_path / "renamed.jsonl", [item | {"id": "new-" + item["id"]} for item in items])
    renamed = {"path": "renamed.jsonl", "cluster": "relation"}
    plan["runs"]["frozen"] = plan["runs"]["control"] | {"fit": {"run": "control"}, "items": renamed}
    write_plan(tmp_path, plan | {"gates": {}})
    lock_and_run_study(tmp_path)
    source, frozen = (prereg.rows(tmp_path, "sweep", run=run) for run in ("control", "frozen"))
    assert list(frozen.item) == ["new-" + name for name in source.item]
    assert frozen.effect.to_numpy() == pytest.approx(source.effect.to_numpy(), abs=1e-5)

    plan["runs"]["control"]["fit"] = {"folds": 2}
    write_plan(tmp_path, plan)
    with pytest.raises(prereg.InputError, match="every item was used by the fit"):
        prereg.check(tmp_path)


def test_leaving_out_a_layer_is_the_block_without_it(tmp_path, tiny_model):
    blocks = {"both": [3, 4, 5], "rest": [3, 5]}
    plan = write_steering_study(tmp_path, tiny_model, 18, blocks=blocks, leave_one_out=True)
    plan["families"]["controls"]["tests"][0]["where"]["left_out"] = "none"
    write_plan(tmp_path, plan)
    rows = prereg.rows(lock_and_run_study(tmp_path), "sweep")
    without = rows[(rows.block == "both") & (rows.left_out == "4")].effect.to_numpy()
    rest = rows[(rows.block == "rest") & (rows.left_out == "none")].effect.to_numpy()
    assert without == pytest.approx(rest, abs=1e-5)


def test_the_papers_cohorts_have_its_count_of_rows(tmp_path):
    plan = write_steering_study(tmp_path, "any/model", 120, fit={"folds": 5, "seeds": 20})
    llama = {
        k: v for k, v in plan["runs"]["control"].items() if k not in ("blocks", "doses", "arms")
    }
    write_lines(tmp_path / "fewer.jsonl", read_lines(tmp_path / "conflicts.jsonl")[:87])
    plan["runs"] = {"control": llama, "qwen": llama | {"items": {"path": "fewer.jsonl"}}}
    plan["families"]["qwen"] = plan["families"]["controls"] | {"run": "qwen"}
    write_plan(tmp_path, plan)
    assert "4,806,540" in studies.run_command("prereg", "check", tmp_path).stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocks": {"deep": [5, 6]}}, "the model's layers are 0 to 5"),
        ({"prompt": "{passage} {question}"}, "different lines"),
        ({"positions": [500]}, "indices into the prompt"),
        ({"leave_one_out": True}, "needs lists of layers"),
        ({"texts": {"parametric": "{contextual}"}}, 'item "capital-1": both answers'),
        (
            {"texts": {"conflict": "{conflict} " * 200}},
            'item ".*": prompt and answer take .* tokens',
        ),
        ({"texts": {"question": "{query}"}}, 'no column "query"'),
        ({"fit": {"run": "other"}}, 'there is no run "other"'),
    ],
)
def test_invalid_settings_cost_no_attempt(tmp_path, tiny_model, settings, message):
    plan = write_steering_study(tmp_path, tiny_model, 18, **settings)
    if "parametric" in settings.get("texts", ()):
        plan["runs"]["control"]["eligible"] = "no_context_parametric"
        write_plan(tmp_path, plan)
    with pytest.raises(prereg.InputError, match=message):
        lock_and_run_study(tmp_path)
    assert not prereg.status(tmp_path).attempts


@pytest.mark.parametrize("fit", [{"share": 0.5}, {"folds": 3}])
def test_an_item_may_not_fit_what_its_duplicate_tests(tmp_path, fit):
    write_steering_study(tmp_path, "any/model", fit=fit)
    items = read_lines(tmp_path / "conflicts.jsonl")
    duplicates = [
        item | {"id": item["id"] + "b", "relation": item["relation"] + "b"} for item in items
    ]
    write_lines(tmp_path / "conflicts.jsonl", items + duplicates)
    with pytest.raises(prereg.InputError, match='"capital-1" and "capital-1b" are the same'):
        prereg.check(tmp_path)


def test_a_borrowed_scale_needs_the_same_split(tmp_path):
    plan = write_steering_study(tmp_path, "any/model", 90)
    plan["runs"]["other"] = plan["runs"]["control"] | {"budget": "control"}
    plan["runs"]["control"]["items"] = plan["runs"]["control"]["items"] | {"pilot": 0.2}
    write_plan(tmp_path, plan)
    with pytest.raises(prereg.InputError, match="the same pilot items"):
        prereg.check(tmp_path)
