"""What a plan's keys select, against pandas, SciPy, scikit-learn and statsmodels."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from statsmodels.stats.multitest import multipletests

import prereg
from tests.support.studies import generate_compare_rows, write_compare_study, write_csv, write_plan

GAIN = {"measure": "score", "where": {"model": "b"}, "minus": {"model": "a"}}


def build_grid(sizes=(3, 5, 2, 4, 6, 3, 4, 2, 5, 3), noise=0, **factors):
    topics = [f"t{topic}" for topic, size in enumerate(sizes) for _ in range(size)]
    rows = pd.DataFrame(
        {"item": f"q{n}", "topic": topic, **dict(zip(factors, levels, strict=True))}
        for n, topic in enumerate(topics)
        for levels in product(*factors.values())
    )
    return rows.assign(score=np.random.default_rng(noise).normal(0.3, 1, len(rows)))


def average_by_item(rows, query, measure="score"):
    return rows.query(query).groupby(["topic", "item"])[measure].mean()


def compute_exact_p(effects, alternative="two-sided"):
    sums = effects.groupby("topic").sum().to_numpy()
    flipped = np.array(list(product((1, -1), repeat=len(sums)))) @ sums
    side = {"two-sided": np.abs, "greater": np.positive, "less": np.negative}[alternative]
    return np.mean(side(flipped) >= side(sums.sum()) - 1e-12)


@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.integers(1, 5), min_size=4, max_size=10),
    st.integers(0, 99),
    st.sampled_from(["two-sided", "greater", "less"]),
)
def test_estimates_exact_p_and_holm(compute_verdict, sizes, seed, alternative):
    factors = {"arm": ["own", "x", "y"], "dose": [-1, 0.5], "replica": [0, 1, 2]}
    rows = build_grid(sizes, seed, **factors)
    test = {
        "measure": "score",
        "for_each": ["dose"],
        "where": {"arm": "own"},
        "minus": {"arm": ["y", "x"]},
        "average_over": ["replica"],
        "fixed": ["replica"],
        "alternative": alternative,
    }
    cells = compute_verdict(rows, [test], factors=factors).cells
    assert [cell.at for cell in cells] == [{"dose": d, "arm": a} for d in (-1, 0.5) for a in "yx"]
    for cell in cells:
        treatment, other = (
            average_by_item(rows, f"dose == {cell.at['dose']} and arm == '{arm}'")
            for arm in ("own", cell.at["arm"])
        )
        effects = treatment - other
        assert (cell.n, cell.clusters) == (sum(sizes), len(sizes))
        assert cell.estimate == pytest.approx(effects.mean())
        assert cell.p == pytest.approx(compute_exact_p(effects, alternative))
        assert cell.standardised_effect == pytest.approx(effects.mean() / effects.std())
        assert cell.share_improved == pytest.approx((effects > 0).mean())
    holm = multipletests([cell.p for cell in cells], method="holm")[1]
    assert [cell.p_adjusted for cell in cells] == pytest.approx(holm)


def test_clusters_and_not_items_are_the_evidence(compute_verdict):
    gains = [0.9, 0.8, 0.7, 0.6, 0.5, -0.4, -0.5, -0.6]
    rows = build_grid([10] * 8, model="ab")
    rows["score"] = (rows.model == "b") * rows.topic.map(lambda topic: gains[int(topic[1])])
    both, greater = compute_verdict(
        rows, [GAIN, GAIN | {"alternative": "greater"}], factors=["model"]
    ).cells
    assert (both.estimate, both.p, greater.p) == pytest.approx((0.25, 0.3125, 0.15625))


def test_rounding_does_not_split_ties(compute_verdict):
    rows = {"item": list("abcd"), "score": [0.1, 0.2, -0.3, 0]}
    assert (
        compute_verdict(rows, [{"measure": "score", "alternative": "greater"}]).cells[0].p == 0.625
    )


def test_a_sampled_p_is_never_zero(compute_verdict):
    rows = {"item": range(60), "score": np.linspace(1, 2, 60)}
    assert compute_verdict(rows, [{"measure": "score"}]).cells[0].p == pytest.approx(1 / 5001)


@pytest.mark.parametrize("statistic", ["mean", "proportion"])
def test_35_of_35_does_not_show_95_percent(compute_verdict, statistic):
    test = {"measure": "ok", "statistic": statistic, "null_value": 0.95, "alternative": "greater"}
    rows = {"item": range(35), "ok": [1] * 35}
    sided, both = compute_verdict(rows, [test, test | {"alternative": "two-sided"}]).cells
    assert sided.p == pytest.approx(stats.binomtest(35, 35, 0.95, "greater").pvalue, abs=1e-3)
    assert both.ci_low == pytest.approx(0.9, abs=1e-3)


def test_a_contrast_over_two_factors_is_their_interaction(compute_verdict):
    factors = {"model": "ab", "shots": [0, 5]}
    rows = build_grid(**factors)
    contrast = {"model": {"b": 1, "a": -1}, "shots": {"5": 1, "0": -1}}
    (cell,) = compute_verdict(
        rows, [{"measure": "score", "contrast": contrast}], factors=factors
    ).cells
    at = {
        (m, s): average_by_item(rows, f"model == '{m}' and shots == {s}")
        for m in "ab"
        for s in (0, 5)
    }
    effects = at["b", 5] - at["b", 0] - at["a", 5] + at["a", 0]
    assert (cell.estimate, cell.p) == pytest.approx((effects.mean(), compute_exact_p(effects)))


def test_a_margin_moves_the_null(compute_verdict):
    rows = build_grid(model="ab")
    test = GAIN | {"null_value": -0.5, "alternative": "greater"}
    (cell,) = compute_verdict(rows, [test], factors=["model"]).cells
    effects = average_by_item(rows, "model == 'b'") - average_by_item(rows, "model == 'a'")
    assert (cell.estimate, cell.p) == pytest.approx(
        (effects.mean(), compute_exact_p(effects + 0.5, "greater"))
    )


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ({"level": "hard"}, "level == 'hard'"),
        ({"level": ["hard", "easy"]}, "level != 'fair'"),
        ({"level": {"not": "hard"}}, "level != 'hard'"),
        ({"length": {"above": 3, "below": 30}}, "3 < length < 30"),
        ({"item": {"not": ["q1", "q2"]}}, "item not in ('q1', 'q2')"),
        ({"valid": 1}, "valid == 1"),
        ({"score": {"above": 0}}, "score > 0"),
        ({"dose": {"above": 0}}, "dose > 0"),
    ],
)
def test_selections(compute_verdict, where, query):
    rows = build_grid(dose=[0, 1, 2])
    rows["length"] = rows.item.str[1:].astype(int)
    rows["level"] = np.array(["easy", "fair", "hard"])[rows.length % 3]
    rows["valid"] = np.random.default_rng(1).integers(0, 2, len(rows))
    test = {"measure": "score", "where": where, "average_over": "dose", "fixed": "dose"}
    (cell,) = compute_verdict(rows, [test], factors=["dose"], attributes=["length", "level"]).cells
    selected = average_by_item(rows, query)
    assert (cell.n, cell.estimate, cell.p) == pytest.approx(
        (len(selected), selected.mean(), compute_exact_p(selected))
    )


def test_a_filter_on_a_measure_keeps_the_items_that_pass_it_on_both_sides(compute_verdict):
    rows = build_grid(model="ab")
    rows["valid"] = np.random.default_rng(2).random(len(rows)) < 0.8
    rows.loc[~rows.valid, "score"] = 99
    test = GAIN | {"where": {"model": "b", "valid": 1}}
    (cell,) = compute_verdict(rows, [test], factors=["model"]).cells
    b, a = (average_by_item(rows, f"valid and model == '{model}'") for model in "ba")
    assert (cell.n, cell.estimate) == pytest.approx(((b - a).count(), (b - a).mean()))


@pytest.mark.parametrize(("policy", "fill"), [("drop", np.nan), ({"fill": -2}, -2)])
def test_a_locked_policy_for_missing_values(compute_verdict, policy, fill):
    rows = build_grid(model="ab")
    rows.loc[[0, 5, 8], "score"] = np.nan
    (cell,) = compute_verdict(rows, [GAIN | {"missing": policy}], factors=["model"]).cells
    filled = rows.fillna(fill)
    effects = average_by_item(filled, "model == 'b'") - average_by_item(filled, "model == 'a'")
    assert (cell.n, cell.missing_rows, cell.estimate) == pytest.approx(
        (effects.count(), 3, effects.mean())
    )


def test_one_test_s_policy_does_not_cover_another(compute_verdict):
    rows = build_grid(model="ab")
    rows.loc[0, "score"] = np.nan
    with pytest.raises(prereg.InputError, match=r"row 2.*score"):
        compute_verdict(rows, [GAIN | {"missing": "drop"}, GAIN], factors=["model"])


def test_groups_of_different_items(compute_verdict):
    rows = build_grid([3] * 20)
    rows["side"] = np.where(rows.topic.str[1:].astype(int) < 9, "left", "right")
    rows["rare"] = rows.topic.isin(["t0", "t1", "t2"])
    tests = [
        {"measure": "score", "where": {"side": "left"}, "minus": {"side": "right"}},
        {"measure": "score", "where": {"rare": True}, "minus": {"rare": False}},
    ]
    enough, few = compute_verdict(rows, tests, attributes=["side", "rare"]).cells
    left, right = (rows[rows.side == s].groupby("topic").score.mean() for s in ("left", "right"))
    welch = stats.ttest_ind(left, right, equal_var=False)
    assert (enough.estimate, enough.clusters) == pytest.approx((left.mean() - right.mean(), 9))
    low, high = welch.confidence_interval()
    assert enough.ci_low <= low < high <= enough.ci_high < high + (high - low) / 5
    assert (few.ci_low, few.p) == (None, None)
    assert "fewer than 8 clusters" in few.reason


def test_each_statistic_reads_its_own_keys(compute_verdict):
    factors = {"model": "ab", "seed": [0, 1]}
    rows, rng = build_grid([4] * 15, **factors), np.random.default_rng(3)
    rows["member"] = rows.item.str[1:].astype(int) % 2
    rows["score"] += rows.member + 3
    rows["other"] = rows.score + rng.normal(size=len(rows))
    rows["mine"], rows["yours"] = (rows.score > 3.8).astype(int), (rows.other > 3.8).astype(int)
    one, scored = {"model": "b", "seed": 0}, {"measure": "score", "label": "member"}
    tests = [
        {"statistic": "auc", "where": {"model": "b"}, "statistic_per": "seed", **scored},
        {"statistic": "auc", "where": {"model": "b"}, "average_over": "seed", **scored},
        {"statistic": "average_precision", "where": one, "minus": {"model": "a"}, **scored},
        {"statistic": "auc", "where": one, "minus": {"measure": "other"}, **scored},
        {"statistic": "spearman", "measure": "score", "against": "other", "where": one},
        {"statistic": "kappa", "measure": "mine", "against": "yours", "where": one},
        {"statistic": "ratio", "measure": "score", "where": one, "over": {"model": "a"}},
        {"statistic": "proportion", "measure": "mine", "where": one},
    ]
    cells = compute_verdict(rows, tests, factors=factors, attributes=["member"]).cells
    b, b1, a = (
        rows[(rows.model == m) & (rows.seed == s)] for m, s in (("b", 0), ("b", 1), ("a", 0))
    )
    auc, ap = metrics.roc_auc_score, metrics.average_precision_score
    assert [cell.estimate for cell in cells] == pytest.approx(
        [
            (auc(b.member, b.score) + auc(b.member, b1.score)) / 2,
            auc(b.member, b.score.to_numpy() + b1.score.to_numpy()),
            ap(b.member, b.score) - ap(b.member, a.score),
            auc(b.member, b.score) - auc(b.member, b.other),
            stats.spearmanr(b.score, b.other).statistic,
            metrics.cohen_kappa_score(b.mine, b.yours),
            b.score.mean() / a.score.mean(),
            b.mine.mean(),
        ]
    )
    assert [cell.null_value for cell in cells[:7]] == [0.5, 0.5, 0, 0, 0, 0, 1]


def test_concordant_seeds(compute_verdict):
    factors = {"model": "ab", "seed": range(5)}
    rows = build_grid(**factors)
    rows["score"] += (rows.model == "b") * np.where(rows.seed < 3, 5, -2)
    (cell,) = compute_verdict(rows, [GAIN | {"average_over": "seed"}], factors=factors).cells
    assert (cell.concordant_seeds, cell.seeds) == (3, 5)


@pytest.mark.parametrize(
    ("correction", "method"),
    [("holm", "holm"), ("bonferroni", "bonferroni"), ("benjamini-hochberg", "fdr_bh")],
)
def test_correcting_within_a_factor(compute_verdict, correction, method):
    factors = {"block": "xy", "dose": [1, 2, 3]}
    tests = [{"measure": "score", "for_each": ["block", "dose"]}]
    family = {"correction": correction, "correct_within": "block"}
    cells = compute_verdict(build_grid(**factors), tests, factors=factors, family=family).cells
    for block in (cells[:3], cells[3:]):
        expected = multipletests([cell.p for cell in block], method=method)[1]
        assert [cell.p_adjusted for cell in block] == pytest.approx(expected)


def test_crossed_clusters_resample_both_margins(compute_verdict):
    rng = np.random.default_rng(4)
    rows = pd.DataFrame(product(range(12), range(14)), columns=["source", "bystander"])
    rows["item"] = rows.index
    rows["score"] = rng.normal(size=14)[rows.bystander] + rng.normal(0, 0.1, len(rows))
    tests = [{"measure": "score", "cluster": c} for c in ("source", ["source", "bystander"])]
    one, both = compute_verdict(rows, tests, attributes=["source", "bystander"]).cells
    low, high = stats.ttest_1samp(rows.groupby("bystander").score.mean(), 0).confidence_interval()
    assert one.ci_high - one.ci_low < (high - low) / 5
    assert both.ci_high - both.ci_low == pytest.approx(high - low, rel=0.3)


def test_row_order_and_other_cells_change_no_digit(compute_verdict):
    rows = build_grid([2] * 30, model="abc")
    levels = {"factors": {"model": list("abc")}}

    def compute_gain(rows, tests):
        verdict = compute_verdict(
            rows, [GAIN | {"name": "gain"}, *tests], factors=levels["factors"]
        )
        return verdict.cells[0].ci_low, verdict.cells[0].ci_high, verdict.cells[0].p

    other = {"measure": "score", "where": {"model": "c"}}
    assert compute_gain(rows, []) == pytest.approx(
        compute_gain(rows.sample(frac=1, random_state=0), [other]), rel=1e-12
    )


def write_two_run_study(study):
    plan = write_compare_study(study)
    run = plan["runs"].pop("eval")
    plan["runs"] = {"old": run, "new": run}
    test = {"name": "change", "measure": "score", "for_each": "model"}
    test |= {"where": {"run": "new"}, "minus": {"run": "old"}}
    alone = {"name": "alone", "measure": "score", "where": {"run": "old", "model": "b"}}
    plan["families"]["primary"] |= {"run": ["old", "new"], "tests": [test, alone]}
    return write_plan(study, plan)


def test_a_family_over_two_runs(tmp_path):
    write_two_run_study(tmp_path)
    prereg.lock(tmp_path)
    old, new = generate_compare_rows(1), generate_compare_rows(2, seed=1)
    prereg.import_results(tmp_path, write_csv(tmp_path / "old.csv", old), run="old")
    waiting = prereg.verdict(tmp_path)
    assert waiting.gates[0].verdict == "not_run"
    assert waiting.cells[2].p_adjusted == pytest.approx(3 * waiting.cells[2].p)

    prereg.import_results(tmp_path, write_csv(tmp_path / "new.csv", new[::-1]), run="new")
    change = (pd.DataFrame(new).score - pd.DataFrame(old).score).to_numpy().reshape(-1, 2)
    cells = prereg.verdict(tmp_path).cells[:2]
    assert [cell.estimate for cell in cells] == pytest.approx(change.mean(0))
    assert [c.standardised_effect for c in cells] == pytest.approx(
        change.mean(0) / change.std(0, ddof=1)
    )


@pytest.mark.parametrize("unclustered", ["old", "new"])
def test_runs_that_disagree_on_clusters_are_refused(tmp_path, unclustered):
    plan = write_two_run_study(tmp_path)
    plan["runs"][unclustered] = plan["runs"]["old"] | {"items": {"path": "items.csv", "id": "item"}}
    write_plan(tmp_path, plan)
    with pytest.raises(prereg.InputError, match="cluster their items differently"):
        prereg.check(tmp_path)
