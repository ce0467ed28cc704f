from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

import prereg
from prereg.analysis.gates import evaluate_gates
from prereg.reports.exports import export_tables
from prereg.reports.latex_numbers import render_numbers
from prereg.study.history import History
from tests.support import studies
from tests.support.studies import REQUIRE

MEANS = {"strong": 3.0, "null": 0.0, "harmful": -3.0}
EACH_ARM = {"measure": "score", "for_each": "arm"}
STRONG_ARM = {"where": {"arm": "strong"}}


@pytest.fixture
def evaluate_plan_gates(compute_verdict):
    noise = np.tile([-1.5, -0.5, 0.5, 1.5], 5)
    rows = [
        {"item": index, "arm": arm, "score": mean + noise[index], "constant": 0.3}
        for arm, mean in MEANS.items()
        for index in range(20)
    ]

    def evaluate(gates, tests=(EACH_ARM,)):
        results = compute_verdict(rows, tests, factors=["arm"], gates=gates).gates
        return {(gate.name, *gate.at.values()): gate for gate in results}

    return evaluate


def list_verdicts(gates):
    return [gate.verdict for gate in gates.values()]


def test_every_cell_must_satisfy_the_gate(evaluate_plan_gates):
    gates = evaluate_plan_gates(
        {
            "each": {"require": REQUIRE, "for_each": "arm"},
            "all": {"require": REQUIRE},
            "one": {"require": REQUIRE, **STRONG_ARM},
        }
    )
    assert list(gates) == [*(("each", arm) for arm in MEANS), ("all",), ("one",)]
    assert list_verdicts(gates) == ["pass", "fail", "fail", "fail", "pass"]
    assert {gate.standing for gate in gates.values()} == {"confirmatory"}


def test_failure_that_satisfies_inconclusive_if_is_inconclusive(evaluate_plan_gates):
    gate = {"require": REQUIRE, "inconclusive_if": ["ci_high > 0.2"]}
    gates = evaluate_plan_gates(
        {
            "each": gate | {"for_each": "arm"},
            "all": gate,
            "some": gate | {"where": {"arm": {"not": "harmful"}}},
        }
    )
    assert list_verdicts(gates) == ["pass", "inconclusive", "fail", "fail", "inconclusive"]
    assert gates["all",].cell.at == {"arm": "harmful"}


def test_needs_matches_levels_and_is_transitive(evaluate_plan_gates):
    trivial = {"require": ["n >= 1"]}
    gates = evaluate_plan_gates(
        {
            "last": trivial | {"needs": "whole"},
            "base": {"require": REQUIRE, "for_each": "arm"},
            "level": trivial | {"for_each": "arm", "needs": "base"},
            "whole": trivial | {"needs": "base"},
        }
    )
    assert [gates["level", arm].verdict for arm in MEANS] == ["pass", *["inconclusive"] * 2]
    assert gates["whole",].verdict == gates["last",].verdict == "inconclusive"


def test_constant_values_give_no_interval_and_no_pass(evaluate_plan_gates):
    test = {"measure": "constant", "where": {"arm": "null"}}
    gate = evaluate_plan_gates({"constant": {"require": REQUIRE}}, [test])["constant",]
    assert (gate.verdict, gate.cell.ci_low) == ("inconclusive", None)
    assert gate.cell.reason in gate.reason


def test_estimate_within_rounding_of_a_threshold_equals_it(evaluate_plan_gates):
    conditions = [f"estimate {operator} 0.3" for operator in (">=", "<=", ">", "<")]
    specs = {f"g{n}": {"require": [c]} for n, c in enumerate([*conditions, "estimate > 0.2999999"])}
    gates = evaluate_plan_gates(specs, [{"measure": "constant", "where": {"arm": "null"}}])
    assert list_verdicts(gates) == ["pass", "pass", "fail", "fail", "pass"]


def test_descriptive_fields_can_be_required(evaluate_plan_gates):
    gates = evaluate_plan_gates(
        {
            "met": STRONG_ARM | {"require": ["standardised_effect > 2.6", "share_improved >= 1"]},
            "missed": STRONG_ARM | {"require": ["standardised_effect > 2.7"]},
        }
    )
    assert list_verdicts(gates) == ["pass", "fail"]


def test_verdict_within_monte_carlo_error_is_borderline(evaluate_plan_gates):
    def evaluate_condition(condition):
        return evaluate_plan_gates({"gate": STRONG_ARM | {"require": [condition]}})["gate",]

    clear = evaluate_condition("ci_low > 0")
    near = evaluate_condition(f"ci_low > {clear.cell.ci_low - 1e-4}")
    assert [(g.verdict, g.borderline) for g in (clear, near)] == [("pass", False), ("pass", True)]


def test_gate_without_inference_is_descriptive_in_every_output(compute_verdict):
    rows = [{"item": index, "score": 1 + index % 5 / 10} for index in range(20)]
    gates = {"point": {"require": ["estimate > 0"]}, "bound": {"require": ["ci_low > 0"]}}
    verdict = compute_verdict(rows, [{"measure": "score"}], gates=gates)
    assert verdict.frame("gates").descriptive.tolist() == [True, False]
    tables = export_tables(verdict)
    for text in (
        *(tables[f"gates.{kind}"] for kind in ("csv", "md", "tex")),
        render_numbers(verdict),
    ):
        lines = [line for line in text.splitlines() if "descriptive" in line]
        assert lines
        assert all("point" in line for line in lines)


COUNTS = [65, 72, 73, 74, 80, 85, 50, 30]


def build_binary_rows():
    return [
        {"item": index, "arm": arm, "score": int(index < count)}
        for arm, count in enumerate(COUNTS)
        for index in range(100)
    ]


@pytest.mark.parametrize(
    ("correction", "method"),
    [("holm", "holm"), ("bonferroni", "bonferroni"), ("benjamini-hochberg", "fdr_bh")],
)
def test_interval_conditions_are_corrected_over_levels(compute_verdict, correction, method):
    """The threshold differs from the null value, and each level's interval is Clopper-Pearson's."""
    gates = {"each": {"for_each": "arm", "require": ["ci_low > 0.6"]}}
    family = {"correction": correction}
    verdict = compute_verdict(
        build_binary_rows(), [EACH_ARM], factors=["arm"], gates=gates, family=family
    )
    p_values = np.minimum(2 * stats.binom.sf(np.array(COUNTS) - 1, 100, 0.6), 1)
    expected = multipletests(p_values, 0.05, method)[0].tolist()
    assert [gate.verdict == "pass" for gate in verdict.gates] == expected
    if correction == "holm":
        assert verdict.gates[1].cell.ci_low > 0.6
        assert "correction for 8 levels" in verdict.gates[1].reason


@pytest.mark.parametrize("family", [{"correction": "none"}, {"correct_within": "arm"}])
def test_levels_follow_a_family_that_is_not_corrected_over_them(compute_verdict, family):
    gates = {"each": {"for_each": "arm", "require": ["ci_low > 0.6"]}}
    verdict = compute_verdict(
        build_binary_rows(), [EACH_ARM], factors=["arm"], gates=gates, family=family
    )
    assert [gate.verdict == "pass" for gate in verdict.gates] == [count >= 70 for count in COUNTS]


def test_too_few_resamples_for_the_correction_are_inconclusive(compute_verdict, tmp_path):
    noise = stats.norm.ppf((np.arange(60) + 0.5) / 60)
    rows = [{"item": n, "arm": arm, "score": 9 + noise[n]} for arm in range(8) for n in range(60)]
    gates = {"each": {"for_each": "arm", "require": ["ci_low > 0"]}}
    family = {"resamples": 199}
    verdict = compute_verdict(rows, [EACH_ARM], factors=["arm"], gates=gates, family=family)
    assert {gate.verdict for gate in verdict.gates} == {"inconclusive"}
    (warning,) = prereg.check(next(tmp_path.iterdir())).warnings
    assert "needs 319 resamples" in warning


@pytest.mark.parametrize(
    ("require", "test", "is_refused"),
    [
        (["p_adjusted < 0.05"], {}, True),
        (["p < 0.05", "ci_high > 0"], {}, True),
        (["p < 0.05", "ci_low > -0.05"], {}, True),
        (["p < 0.05", "ci_low > -0.05"], {"null_value": -0.05}, False),
        (["p < 0.05", "estimate < 0"], {}, False),
        (["p < 0.05"], {"alternative": "less"}, False),
    ],
)
def test_check_refuses_a_gate_that_either_sign_passes(tmp_path, require, test, is_refused):
    plan = studies.write_compare_study(tmp_path)
    plan["families"]["primary"]["tests"][0] |= test
    plan["gates"]["b_wins"]["require"] = require
    studies.write_plan(tmp_path, plan)
    if is_refused:
        with pytest.raises(prereg.InputError, match="wrong direction"):
            prereg.check(tmp_path)
        plan["gates"]["b_wins"]["either_direction"] = True
        studies.write_plan(tmp_path, plan)
    assert prereg.check(tmp_path).warnings == []


def test_either_direction_passes_on_both_sides(evaluate_plan_gates):
    gate = {"require": ["p_adjusted < 0.05"], "for_each": "arm", "either_direction": True}
    assert list_verdicts(evaluate_plan_gates({"each": gate})) == ["pass", "fail", "pass"]


@pytest.mark.parametrize(("gain", "expected"), [(2, "pass"), (-2, "inconclusive")])
def test_locked_gate_without_direction_stays_runnable(tmp_path, monkeypatch, gain, expected):
    plan = studies.write_compare_study(tmp_path)
    plan["gates"]["b_wins"]["require"] = ["p_adjusted < 0.05"]
    studies.write_plan(tmp_path, plan)
    with monkeypatch.context() as patch:
        patch.setattr("prereg.plan.compiler.check_gate", lambda *_: None)
        prereg.lock(tmp_path)
    results = studies.write_csv(tmp_path / "results.csv", studies.generate_compare_rows(gain))
    prereg.import_results(tmp_path, results)
    (gate,) = prereg.verdict(tmp_path).gates
    assert (gate.verdict, gate.standing) == (expected, "confirmatory")
    assert "names no direction" in gate.reason
    assert "names no direction" in prereg.check(tmp_path).warnings[0]


def test_levels_are_corrected_jointly_over_their_conditions(compute_verdict, tmp_path):
    """Each condition alone would pass Holm's correction, because it is weak in only one level."""
    rows = [{"item": n, "arm": arm, "score": n % 7 - 3.0} for arm in "ab" for n in range(70)]
    gates = {"each": {"for_each": "arm", "require": ["ci_low > -5", "ci_high < 5"]}}
    verdict = compute_verdict(rows, [EACH_ARM], factors=["arm"], gates=gates)
    lock = History.from_study(next(tmp_path.iterdir())).current.lock
    cells = [
        replace(cell, threshold_p=cell.threshold_p | {threshold: 0.04})
        for cell, threshold in zip(verdict.cells, ("-5.0", "5.0"), strict=True)
    ]
    assert [gate.verdict for gate in verdict.gates] == ["pass", "pass"]
    assert [d.verdict for d in evaluate_gates(lock, {"main": cells})["each"]] == ["fail", "fail"]


@pytest.mark.parametrize(
    ("gain_count", "keys", "expected"),
    [
        (16, {}, "inconclusive"),
        (16, {"alternative": "greater"}, "inconclusive"),
        (16, {"test": "sign-flip"}, "pass"),
        (70, {}, "pass"),
    ],
)
def test_p_value_needs_the_interval_to_agree(compute_verdict, gain_count, keys, expected):
    """A loss of 8 in 2% of items cancels 16 gains of 1, and 13% of samples contain no such loss."""
    rows = [{"item": index, "change": int(index < gain_count)} for index in range(100)]
    gates = {"gain": {"require": ["estimate > 0", "p_adjusted < 0.05"]}}
    tests = [{"measure": "change", **keys}]
    (gate,) = compute_verdict(rows, tests, gates=gates, ranges={"change": [-9, 9]}).gates
    assert (gate.verdict, gate.cell.method) == (expected, "sign-flip")
    assert gate.cell.p < 0.001


@pytest.mark.parametrize(("alternative", "expected"), [("greater", "pass"), ("two-sided", "fail")])
def test_one_sided_p_value_needs_only_a_one_sided_bound(compute_verdict, alternative, expected):
    values = stats.norm.ppf((np.arange(200) + 0.5) / 200) + 1.8 / np.sqrt(200)
    rows = [{"item": index, "score": value} for index, value in enumerate(values)]
    gates = {"gain": {"require": ["estimate > 0", "p < 0.05"]}}
    tests = [{"measure": "score", "alternative": alternative}]
    (gate,) = compute_verdict(rows, tests, gates=gates).gates
    assert (gate.verdict, gate.cell.ci_low < 0) == (expected, True)
