"""Short runs of the calibration study, on the processes that a naive interval fails."""

import pytest

from benchmarks.calibration.cells import compute_truth, simulate_cell
from benchmarks.calibration.gates import SCENARIOS, compile_scenario, simulate_gates
from benchmarks.calibration.processes import PROCESSES

PROCESSES_BY_NAME = {(process.statistic, process.description): process for process in PROCESSES}


@pytest.mark.parametrize(
    ("statistic", "description", "layout", "cluster_count"),
    [
        ("proportion", "unpaired, 0.9", "single", 10),
        ("proportion", "macro average, 0.9", "single", 10),
        ("proportion", "failing clusters, others 0.01", "large", 20),
        ("proportion", "failing clusters, difference", "large", 20),
        ("proportion", "2 seeds", "single", 2000),
        ("mean", "rare rating losses", "single", 100),
    ],
)
def test_true_null_is_rarely_excluded(statistic, description, layout, cluster_count):
    process = PROCESSES_BY_NAME[statistic, description]
    rates = simulate_cell(process, compute_truth(process), layout, cluster_count, 150)
    assert not rates.exceeds(0.06)
    assert rates.power > 0.1


@pytest.mark.parametrize(("layout", "cluster_count"), [("crossed", 12), ("unequal", 20)])
def test_normal_data_keeps_its_power(layout, cluster_count):
    rates = simulate_cell(PROCESSES_BY_NAME["mean", "normal"], 0, layout, cluster_count, 200)
    assert not rates.exceeds(0.05)
    assert rates.power > 0.4


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.description)
def test_gate_scenario_passes_a_large_effect_in_its_direction(scenario, tmp_path):
    plan = compile_scenario(scenario, tmp_path)
    above, below = simulate_gates(scenario, plan, 1.8 * scenario.effect, 6)
    assert above > below
