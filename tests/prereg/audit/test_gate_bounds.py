"""Forgeries that a sample can miss, or that lie within rounding error, must not look robust."""

import shutil
from unittest import mock

import numpy as np
import pytest

import prereg
from harness.engine import Engine
from tests.harness.engine.architectures import ARCHITECTURES
from tests.prereg.audit.test_replayer import bound_sample, forge, replay_every_row
from tests.support import studies
from tests.support.forged_results import replace_device_name
from tests.support.forgery import Forgery
from tests.support.tiny_models import save_tiny_model

SEEDS = range(20)


@pytest.fixture(scope="module")
def honest(tmp_path_factory, tiny_model):
    """A float32 sweep, whose sampled errors are about 1e-6. The smaller dose has no effect."""
    study = tmp_path_factory.mktemp("float32")
    plan = studies.write_steering_study(study, tiny_model, 120, blocks=["late"], doses=[1e-7, 1])
    plan["runs"]["control"] |= {"prompt": "{passage}\n{question}", "arms": {"pc1": 1}}
    items = studies.read_lines(study / "conflicts.jsonl")
    studies.write_lines(
        study / "conflicts.jsonl", [item | {"odd": n % 2} for n, item in enumerate(items)]
    )
    shared = {"measure": "effect", "average_over": ["arm", "block", "replica", "seed"]}
    tests = {
        "mean": {"where": {"dose": 1}},
        "median": {"statistic": "quantile", "where": {"dose": 1}},
        "ranks": {"statistic": "auc", "label": "odd", "where": {"dose": 1}},
        "share": {"where": {"dose": 1e-7}},
    }
    plan["families"]["controls"]["tests"] = [
        {"name": name, **shared, **test} for name, test in tests.items()
    ]
    plan["gates"] = {
        name: {"families": ["controls"], "tests": [name], "require": ["estimate > -9"]}
        for name in tests
    }
    plan["gates"]["share"]["require"] = ["share_improved > 0.8"]
    studies.write_plan(study, plan)
    return studies.lock_and_run_study(study)


def get_estimates(study):
    return {cell.test: cell.estimate for cell in prereg.verdict(study).cells}


def test_the_bound_covers_altered_rows_that_the_sample_misses(honest, tmp_path):
    rows = prereg.rows(honest, stage="sweep").query("dose == 1")
    lowest = rows.effect.nsmallest(4)
    shifts = rows.effect.max() - lowest
    forged = forge(honest, tmp_path, lambda frame: frame.row.map(shifts).fillna(0))
    expected = {
        name: abs(estimate - get_estimates(honest)[name])
        for name, estimate in get_estimates(forged).items()
    }
    # These samples are of the forged record, and none of them contains an altered row.
    replayer = replay_every_row(forged, skipped={(1, "sweep", row) for row in lowest.index})
    for name in ("mean", "median", "ranks"):
        assert expected[name] > 1e-4
    for seed in SEEDS:
        gates = bound_sample(replayer, 30, seed)
        for name in ("mean", "median", "ranks"):
            assert gates[name].discrepancy_bound >= expected[name], name
        assert gates["mean"].sampled_bound < 1e-4


def test_an_honest_bound_shrinks_to_the_rounding_error(honest):
    replayer = replay_every_row(honest)
    gates = [bound_sample(replayer, count)["mean"] for count in (20, 80, 240, None)]
    bounds = [gate.discrepancy_bound for gate in gates]
    assert bounds == sorted(bounds, reverse=True)
    assert bounds[-1] < 1e-5
    assert all(gate.robust for gate in gates)


def test_a_share_of_signs_within_rounding_error_is_not_robust(honest, tmp_path):
    assert studies.get_gate_verdicts(honest)["share",] == "fail"
    forged = forge(honest, tmp_path, lambda rows: 2e-5 * (rows.dose < 1))
    replay = prereg.verify_ledger(forged, replay="all").replay
    gates = {gate.name: (gate.verdict, gate.robust) for gate in replay.gates}
    assert (gates["share"], gates["mean"]) == (("pass", False), ("pass", True))


def test_a_direction_planted_in_the_stored_states_fails(tmp_path, tiny_model):
    plan = studies.write_steering_study(tmp_path / "honest", tiny_model, 18, blocks=["late"])
    plan["runs"]["control"]["model"]["dtype"] = "bfloat16"
    studies.write_plan(tmp_path / "honest", plan)
    forged, read = shutil.copytree(tmp_path / "honest", tmp_path / "forged"), Engine.read
    rng = np.random.default_rng(0)

    def plant_direction(self, *arguments, **options):
        readings = list(read(self, *arguments, **options))
        for states in (r.arrays["states"] for r in readings if "states" in r.arrays):
            states += 0.1 * rng.choice([-1, 1]) * np.abs(states).max(axis=1, keepdims=True)
        return readings

    with mock.patch.object(Engine, "read", plant_direction):
        studies.lock_and_run_study(forged)
    audit = prereg.verify_ledger(replace_device_name(Forgery(forged)).write_record(), replay="all")
    assert 'array "states"' in audit.notes["replayed"]
    honest_study = studies.lock_and_run_study(tmp_path / "honest")
    assert prereg.verify_ledger(honest_study, replay="all").levels["replayed"] == "shown"


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("mixtral", "float16"), ("gpt_oss", "float16")]
)
def test_honest_near_ties_of_a_router_pass(tmp_path, architecture, dtype):
    model = save_tiny_model(
        tmp_path / "model", architecture, layers=4, **ARCHITECTURES[architecture]
    )
    settings = {"blocks": {"third": [2]}, "doses": [1], "prompt": "{passage}\n{question}"}
    plan = studies.write_steering_study(tmp_path / "study", model, 30, **settings)
    plan["runs"]["control"]["model"]["dtype"] = dtype
    studies.write_plan(tmp_path / "study", plan)
    study = studies.lock_and_run_study(tmp_path / "study")
    audit = prereg.verify_ledger(study, replay="all")
    assert (audit.levels["replayed"], audit.notes) == ("shown", {})
    assert audit.replay.max_relative_logit_error > audit.replay.tolerances["control"]
    forged = forge(study, tmp_path, lambda rows: 5.0 * (rows.row == 5))
    assert "row 5 does not" in prereg.verify_ledger(forged, replay="all").notes["replayed"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_probe_of_16_bit_states_has_no_bound(tmp_path, tiny_models, dtype):
    def edit_plan(plan):
        run = plan["runs"]["exposure"]
        run |= {"predictors": ["l2", "perplexity"], "versus": ["no_context"], "models": {}}
        run["model"]["dtype"] = dtype
        test = {"name": "auc", "statistic": "auc", "measure": "score", "label": "member"}
        test["for_each"] = ["predictor"]
        plan["families"] = {"all": {"run": "exposure", "resamples": 200, "tests": [test]}}
        plan["gates"] = {
            name: {"families": ["all"], "where": {"predictor": name}, "require": ["estimate > -1"]}
            for name in run["predictors"]
        }

    studies.write_template_study(tmp_path, "exposure", tiny_models, 40, edit_plan)
    replay = prereg.verify_ledger(studies.lock_and_run_study(tmp_path), replay="all").replay
    gates = {gate.name: (gate.discrepancy_bound is not None, gate.robust) for gate in replay.gates}
    assert gates == {"l2": (dtype == "float32",) * 2, "perplexity": (True, True)}
