import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.power import TTestPower

import prereg
from prereg.cli.render import render_power
from tests.support.studies import write_compare_study, write_csv, write_plan

T_TEST = TTestPower()


def import_pilot(study, build_rows):
    item_ids = prereg.pilot(study).items["eval"]
    prereg.pilot(study, write_csv(study / "pilot.csv", build_rows(item_ids)))


def import_paired_pilot(study, differences):
    import_pilot(
        study,
        lambda item_ids: [
            {"item": item, "model": model, "score": max(sign * difference, 0)}
            for item, difference in zip(item_ids, differences, strict=True)
            for model, sign in (("a", -1), ("b", 1))
        ],
    )


def build_normal_quantiles(count):
    values = stats.norm.ppf((np.arange(count) + 0.5) / count)
    return values / values.std(ddof=1)


def compute_mcnemar_power(item_count, gain_rate, loss_rate):
    """Return the exact power of McNemar's test, which is the sign-flip test of 0/1 pairs."""
    discordant = np.arange(item_count + 1)
    critical = stats.binom.isf(0.025, discordant, 0.5)
    rejection = stats.binom.sf(critical, discordant, gain_rate / (gain_rate + loss_rate))
    return stats.binom.pmf(discordant, item_count, gain_rate + loss_rate) @ rejection


def test_stated_power_matches_the_t_test(tmp_path):
    write_compare_study(tmp_path, clusters=60, size=1)
    (gate,) = prereg.power(tmp_path, effect=0.6, spread=2, icc=0).gates

    assert (gate.values, gate.power_low) == ("normal", None)
    assert gate.power == pytest.approx(T_TEST.power(0.3, 60, 0.05), abs=0.05)
    expected_effect = 2 * T_TEST.solve_power(nobs=60, alpha=0.05, power=0.8)
    assert gate.smallest_effect == pytest.approx(expected_effect, rel=0.06)
    assert gate.clusters_needed == pytest.approx(T_TEST.solve_power(0.3, None, 0.05, 0.8), rel=0.12)


@pytest.mark.parametrize(("clusters", "size", "effect"), [(20_000, 1, 0.017), (100, 200, 0.03)])
def test_large_design_is_reduced_without_changing_its_power(tmp_path, clusters, size, effect):
    write_compare_study(tmp_path, clusters=clusters, size=size)
    (gate,) = prereg.power(tmp_path, effect=effect, spread=1, icc=0.01, simulations=600).gates
    cluster_spread = np.sqrt(0.01 + 0.99 / size)
    expected = T_TEST.power(effect / cluster_spread, clusters, 0.05)
    assert gate.power == pytest.approx(expected, abs=0.05)


def test_clustering_and_the_correction_reduce_power(tmp_path):
    plan = write_compare_study(tmp_path, clusters=60, size=4)
    plan["runs"]["eval"]["factors"]["prompt"] = [1, 2, 3, 4]
    family = plan["families"]["primary"]
    family["correction"], family["tests"][0]["for_each"] = "bonferroni", ["prompt"]
    interval_only = {"families": "primary", "for_each": "prompt", "require": ["ci_low > 0"]}
    plan["gates"] |= {"interval": interval_only, "chained": interval_only | {"needs": "b_wins"}}
    write_plan(tmp_path, plan)
    gates = prereg.power(tmp_path, effect=0.35, spread=1, icc=0.5, simulations=600).gates
    power = {gate.name: gate.power for gate in gates}

    expected = T_TEST.power(0.35 / np.sqrt(0.5 + 0.5 / 4), 60, 0.0125)
    assert power["interval"] == pytest.approx(expected, abs=0.07)
    assert power["b_wins"] == pytest.approx(expected**4, abs=0.1)
    assert power["chained"] <= power["b_wins"]


def test_gate_on_a_decrease_is_simulated_on_that_side(tmp_path):
    plan = write_compare_study(tmp_path, clusters=30, size=1)
    plan["gates"]["b_wins"]["require"] = ["ci_high < 0"]
    write_plan(tmp_path, plan)
    assert prereg.power(tmp_path, effect=-1, spread=1, simulations=100).gates[0].power > 0.95
    assert prereg.power(tmp_path, effect=0, spread=1, simulations=200).gates[0].power < 0.06


def test_binary_measure_has_the_power_of_its_exact_test(tmp_path):
    plan = write_compare_study(tmp_path, clusters=150, size=1)
    plan["runs"]["eval"]["measures"] = ["correct"]
    plan["families"]["primary"]["tests"][0]["measure"] = "correct"
    plan["gates"]["b_wins"]["require"] = ["estimate > 0", "p < 0.05"]
    write_plan(tmp_path, plan)
    (gate,) = prereg.power(tmp_path, effect=0.1, spread=np.sqrt(0.19), icc=0).gates
    assert gate.values == "binary"
    assert gate.power == pytest.approx(compute_mcnemar_power(150, 0.15, 0.05), abs=0.03)


def test_equivalence_is_simulated_at_an_effect_of_zero(tmp_path):
    plan = write_compare_study(tmp_path, clusters=100, size=1)
    plan["families"]["primary"]["tests"][0]["equivalence_margin"] = 0.27
    plan["gates"]["b_wins"]["require"] = ["p_adjusted < 0.05"]
    write_plan(tmp_path, plan)
    (gate,) = prereg.power(tmp_path, spread=1, icc=0).gates

    assert (gate.effect, gate.smallest_effect) == (0, None)
    expected = 2 * stats.norm.cdf(2.7 - stats.t.ppf(0.95, 99)) - 1
    assert gate.power == pytest.approx(expected, abs=0.05)
    needed = ((stats.norm.ppf(0.95) + stats.norm.ppf(0.9)) / 0.27) ** 2
    assert gate.clusters_needed == pytest.approx(needed, rel=0.15)


def test_power_from_a_pilot_has_an_interval(tmp_path):
    write_compare_study(tmp_path, clusters=100, size=1, pilot=0.2)
    import_paired_pilot(tmp_path, 0.3 + build_normal_quantiles(20))
    estimated = prereg.power(tmp_path, simulations=400)
    (unstated,), (stated,) = (
        estimated.gates,
        prereg.power(tmp_path, effect=0.3, simulations=400).gates,
    )

    assert (estimated.pilot_clusters, unstated.effect) == (20, pytest.approx(0.3))
    assert unstated.power == pytest.approx(T_TEST.power(0.3, 80, 0.05), abs=0.07)
    assert unstated.power_low < 0.05 < 0.99 < unstated.power_high
    spreads = np.sqrt(19 / stats.chi2.ppf([0.025, 0.975], 19))
    expected = [T_TEST.power(0.3 / spread, 80, 0.05) for spread in spreads]
    assert [stated.power_low, stated.power_high] == pytest.approx(expected, abs=0.1)
    assert f"{unstated.power_low:.0%} to {unstated.power_high:.0%}" in "\n".join(
        render_power(estimated)
    )


def test_stated_effect_keeps_a_binary_pilot_binary(tmp_path):
    plan = write_compare_study(tmp_path, clusters=300, size=1, pilot=0.5)
    plan["gates"]["b_wins"]["require"] = ["estimate > 0", "p < 0.05"]
    write_plan(tmp_path, plan)
    import_paired_pilot(tmp_path, [1] * 15 + [-1] * 15 + [0] * 120)
    (gate,) = prereg.power(tmp_path, effect=0.1).gates
    assert gate.power == pytest.approx(compute_mcnemar_power(150, 0.15, 0.05), abs=0.04)


def test_power_of_an_auc_from_a_pilot(tmp_path):
    plan = write_compare_study(tmp_path, clusters=120, size=1, pilot=0.5)
    plan["runs"]["eval"] |= {"factors": {}, "measures": ["score", "member"]}
    test = {"name": "auc", "statistic": "auc", "measure": "score", "label": "member"}
    plan["families"]["primary"]["tests"] = [test]
    plan["gates"]["b_wins"]["require"] = ["ci_low > 0.5"]
    write_plan(tmp_path, plan)
    rng = np.random.default_rng(0)
    import_pilot(
        tmp_path,
        lambda item_ids: [
            {"item": item, "member": index % 2, "score": rng.normal(index % 2)}
            for index, item in enumerate(item_ids)
        ],
    )
    # Hanley and McNeil's standard error of such an AUC, on 30 + 30 items, is about 0.06.
    (gate,) = prereg.power(tmp_path, simulations=100).gates
    assert gate.smallest_effect == pytest.approx(0.19, abs=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no pilot rows"),
        ({"spread": 1}, "both --effect"),
        ({"effect": 1, "spread": 1, "icc": 2}, "share from 0 to 1, got 2"),
        ({"effect": 0.1, "spread": 2, "values": "binary"}, "does not fit"),
    ],
)
def test_invalid_arguments_are_refused(tmp_path, options, message):
    write_compare_study(tmp_path)
    with pytest.raises(prereg.InputError, match=message):
        prereg.power(tmp_path, **options)
