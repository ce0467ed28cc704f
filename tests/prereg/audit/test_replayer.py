"""Replay of 16-bit records: what it reports on honest ones, and which forgeries it detects."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import hypergeom
from sklearn.metrics import roc_auc_score

import prereg
from prereg.audit.contrasts import Discrepancy
from prereg.audit.gate_bounds import bound_gates
from prereg.audit.gated_cells import list_gate_versions
from prereg.audit.model_files import ModelFinder, find_model_directories
from prereg.audit.replayer import Replayer
from prereg.study.history import History
from tests.support import studies
from tests.support.docs_examples import run_command
from tests.support.forged_results import replace_device_name, shift_margins
from tests.support.forgery import Forgery


@pytest.fixture(scope="module")
def honest(tmp_path_factory, tiny_model):
    """A bfloat16 sweep with a mean, an AUC and a 0/1 outcome under gates."""
    study = tmp_path_factory.mktemp("bfloat16")
    settings = {"blocks": ["late"], "doses": [1], "arms": {"pc1": 1, "isotropic": 2}}
    plan = studies.write_steering_study(study, tiny_model, 60, **settings)
    plan["runs"]["control"] |= {
        "prompt": "{passage}\n{question}",
    }
    plan["runs"]["control"]["model"]["dtype"] = "bfloat16"
    items = studies.read_lines(study / "conflicts.jsonl")
    studies.write_lines(
        study / "conflicts.jsonl", [item | {"odd": n % 2} for n, item in enumerate(items)]
    )
    arm = {"where": {"arm": "pc1"}, "average_over": ["block", "dose", "replica", "seed"]}
    tests = [
        {"name": "ranks", "statistic": "auc", "measure": "margin", "label": "odd", **arm},
        {"name": "flips", "measure": "clean_parametric"},
    ]
    plan["families"]["others"] = {"run": "control", "resamples": 200, "tests": tests}
    plan["gates"] = {
        "steers": {"families": ["controls"], "require": ["estimate > -9"]},
        "ranks": {"families": ["others"], "tests": ["ranks"], "require": ["estimate > 0"]},
        "flips": {"families": ["others"], "tests": ["flips"], "require": ["estimate < 0.01"]},
        "follows": {"families": ["controls"], "require": ["estimate > -8"], "needs": ["flips"]},
    }
    studies.write_plan(study, plan)
    return studies.lock_and_run_study(study)


@pytest.fixture(scope="module")
def replayer(honest):
    return replay_every_row(honest)


def replay_every_row(study, skipped=frozenset()):
    """Replay all rows but the `skipped` ones, which `bound_sample` then never samples."""
    replayer = Replayer(
        History.from_path(study), ModelFinder(find_model_directories(study)), None, False
    )
    keys = set(replayer.draw_sample(None, random.Random()).rows) - skipped
    rows, dependencies = replayer.add_dependencies(keys)
    replayer.replay_attempt(1, rows, dependencies, lambda *_: None)
    return replayer


def bound_sample(replayer, count, seed=0):
    """Return each gate's result by name, for a sample of `count` of the replayed rows."""
    sample, rows = replayer.draw_sample(count, random.Random(seed)), {}
    for key in ((1, stage) for stage in replayer.replays[1].stages):
        replayed = replayer.replays[1].context.replayed_measures[key[1]]
        rows[key] = {row[2] for row in sample.rows if row[:2] == key and row[2] in replayed}
    discrepancies, _ = replayer.measure_errors(rows)
    gates = bound_gates(replayer.gates, discrepancies, len(sample.rows), sample.population)
    return {gate.name: gate for gate in gates}


def forge(honest, tmp_path, get_shifts):
    forgery = Forgery(shutil.copytree(honest, tmp_path / "forged"))
    return shift_margins(replace_device_name(forgery), get_shifts).write_record()


def test_a_census_gives_the_stored_estimate_less_the_replayed_one(honest, replayer):
    stored = prereg.rows(honest, stage="sweep")
    labels = {item["id"]: item["odd"] for item in studies.read_lines(honest / "conflicts.jsonl")}
    replay = replayer.replays[1]
    values = np.array([v for _, v in sorted(replay.context.replayed_measures["sweep"].items())])
    replayed = stored.assign(**dict(zip(replay.stages["sweep"].measures, values.T, strict=True)))

    def compute_estimates(rows):
        means, pc1 = rows.groupby("arm").aligned_effect.mean(), rows[rows.arm == "pc1"]
        return np.array(
            [
                means["pc1"] - means["isotropic"],
                roc_auc_score(pc1["item"].map(labels).astype(int), pc1.margin),
            ]
        )

    expected = compute_estimates(stored) - compute_estimates(replayed)
    gates = bound_sample(replayer, None)
    assert [gates["steers"].discrepancy, gates["ranks"].discrepancy] == pytest.approx(expected)
    assert gates["steers"].discrepancy_bound == pytest.approx(abs(expected[0]))
    assert 0 < abs(expected[0]) < 0.01
    assert all(gate.robust and gate.next_sample is None for gate in gates.values())


def test_the_bound_covers_a_forged_effect_and_names_a_larger_sample(honest, tmp_path):
    # At dose 1, raising the margin lowers the aligned effect.
    forged = replay_every_row(forge(honest, tmp_path, lambda rows: 0.004 * (rows.arm == "pc1")))
    true_discrepancy = bound_sample(forged, None)["steers"].discrepancy
    assert true_discrepancy == pytest.approx(-0.004, abs=0.002)
    gates = [bound_sample(forged, 30, seed)["steers"] for seed in range(20)]
    assert sum(gate.discrepancy_bound >= abs(true_discrepancy) for gate in gates) >= 19
    assert np.mean([gate.discrepancy for gate in gates]) == pytest.approx(
        true_discrepancy, abs=0.001
    )
    assert {gate.next_sample for gate in gates} == {120}


def test_unsampled_flips_keep_a_close_verdict_and_its_dependents_from_being_robust(
    honest, replayer
):
    gates = bound_sample(replayer, 30)
    flips = gates["flips"]
    assert (flips.verdict, flips.discrepancy) == ("pass", 0)
    row_count = len(prereg.rows(honest, stage="clean"))
    flip_count = round(flips.discrepancy_bound * row_count)
    miss_probabilities = hypergeom.pmf(
        0, row_count, [flip_count, flip_count + 1], flips.items_sampled
    )
    assert miss_probabilities[0] > 0.05 >= miss_probabilities[1]
    assert [gates[name].robust for name in ("steers", "flips", "follows")] == [True, False, False]


def test_the_terminal_the_json_and_the_page_give_each_bound(honest):
    status, output, _ = run_command(f"prereg report {honest} --replay 20")
    assert (status, "--replay 80 gives about" in output) == (0, True)
    assert "and the verdict survives that" in Path(honest, "report/index.html").read_text()
    replay = json.loads(run_command(f"verify-ledger {honest} --replay 20 --json")[1])["replay"]
    assert replay["gates"][0].keys() >= {"name", "at", "discrepancy", "discrepancy_bound", "robust"}
    assert replay["fit_rows_replayed"] < replay["fit_rows"]


@pytest.mark.parametrize(
    ("get_shifts", "message"),
    [
        (lambda rows: 0.05 * (rows.arm == "pc1"), "on average"),
        (lambda rows: 0.5 * (rows.row == 5), "standard deviations"),
    ],
)
def test_a_forgery_inside_the_tolerance_fails(honest, tmp_path, get_shifts, message):
    audit = prereg.verify_ledger(forge(honest, tmp_path, get_shifts), replay="all")
    assert (audit.levels["consistent"], audit.levels["replayed"]) == ("shown", "failed")
    assert message in audit.notes["replayed"]


def test_equal_bits_are_required_only_of_this_machines_own_build(honest, tmp_path):
    def change_last_bit(rows):
        rows["runner_up_logit"] = np.nextafter(rows.runner_up_logit, np.float32(0))

    assert prereg.verify_ledger(honest, replay="all").replay.exact_batches == 3
    forgery = Forgery(shutil.copytree(honest, tmp_path / "forged")).edit_tables(
        "tokens-*", change_last_bit
    )
    assert (
        "equal bits" in prereg.verify_ledger(forgery.write_record(), replay="all").notes["replayed"]
    )
    (start,) = forgery.find_files("start-*")
    forgery.files[start] = forgery.files[start].replace(
        b'"harness_sha256":"', b'"harness_sha256":"0'
    )
    replay = prereg.verify_ledger(forgery.write_record(), replay=5).replay
    assert (replay.same_environment, replay.exact_batches) == (True, 0)


def test_other_prompts_fail_unless_an_older_task_version_built_them(honest, tmp_path):
    def replace_prompts(rows):
        rows["prompt_sha256"] = "0" * 64

    forgery = Forgery(shutil.copytree(honest, tmp_path / "forged"))
    forgery.edit_tables("clean/instances-*", replace_prompts)
    assert prereg.verify_ledger(forgery.write_record(), replay=20).levels["replayed"] == "failed"
    forgery.edit_lock(lambda lock: lock["methods"].update(tasks="1"))
    audit = prereg.verify_ledger(forgery.write_record(), replay=20)
    assert (audit.levels["replayed"], audit.exit_status) == ("not_checked", 2)
    assert "older version of its task" in audit.notes["replayed"]


def test_a_plain_mean_has_the_errors_that_substitution_gives(replayer, monkeypatch):
    contrast = replayer.gates[0].entries[0].deciding.contrast
    rows, _ = replayer.add_dependencies(replayer.draw_sample(40, random.Random(0)).rows)
    assert contrast.is_linear
    direct = replayer.measure_errors(rows)[0][contrast].errors
    monkeypatch.setattr(contrast, "is_linear", False)
    assert direct.any()
    np.testing.assert_allclose(direct, replayer.measure_errors(rows)[0][contrast].errors, atol=1e-9)


@pytest.mark.parametrize(("error", "is_robust"), [(1e-6, True), (50.0, False)])
def test_an_unsampled_cell_does_not_uphold_a_failure(tmp_path, tiny_model, error, is_robust):
    plan = studies.write_steering_study(tmp_path, tiny_model, 18, blocks=["late"])
    plan["gates"]["steers"]["require"] = ["estimate > 5"]
    studies.write_plan(tmp_path, plan)
    history = History.from_path(studies.lock_and_run_study(tmp_path))
    versions = list_gate_versions(history)
    (entry,) = versions[0].entries
    discrepancies = {
        cell.contrast: Discrepancy(np.empty(0), np.empty((1, 0))) for cell in entry.cells
    }
    discrepancies[entry.deciding.contrast] = Discrepancy(
        np.array([error, -error]), np.array([[0, 1]]), item_count=2
    )
    (gate,) = bound_gates(versions, discrepancies, 4, 100)
    assert (gate.verdict, gate.cells_sampled, gate.robust) == ("fail", 1, is_robust)
