"""Derived measures, statistics with parameters and corrected judges, through a plan."""

from itertools import combinations, product
from statistics import mode

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import prereg
from tests.support import studies

EPOCHS = 5
OVER_EPOCHS = {"measure": "correct", "over": "epoch"}
PREFERENCES = {"A": 0, "tie": 0.5, "B": 1}


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    levels = [[f"q{n}" for n in range(40)], ["a", "b"], range(EPOCHS)]
    frame = pd.MultiIndex.from_product(levels, names=["item", "model", "epoch"]).to_frame(False)
    return frame.assign(
        correct=rng.integers(0, 2, len(frame)),
        seconds=rng.lognormal(size=len(frame)),
        rating=rng.integers(1, 4, len(frame)),
        preference=rng.choice(list(PREFERENCES), len(frame)),
    )


def estimate_derived(compute_verdict, rows, derive, **test):
    test = {"measure": "derived", "where": {"model": "b"}, "minus": {"model": "a"}, **test}
    measures = [name for name in ("correct", "seconds", "rating") if name in rows]
    measures += ["preference"] if derive["derived"].get("map") == "preference" else []
    verdict = compute_verdict(
        rows, [test], factors=["model", "epoch"], derive=derive, measures=measures
    )
    return verdict.cells[0]


def compute_pass_at_3(outcomes):
    return np.mean([any(subset) for subset in combinations(outcomes, 3)])


@pytest.mark.parametrize(
    ("derivation", "oracle"),
    [
        ({"pass_at": 3, **OVER_EPOCHS}, lambda group: compute_pass_at_3(group.correct)),
        ({"at_least": 3, **OVER_EPOCHS}, lambda group: float(group.correct.sum() >= 3)),
        (
            {"reduce": "max", "measure": "seconds", "over": "epoch"},
            lambda group: group.seconds.max(),
        ),
        (
            {"reduce": "min", "measure": "seconds", "over": "epoch"},
            lambda group: group.seconds.min(),
        ),
        ({"reduce": "mean", **OVER_EPOCHS}, lambda group: group.correct.mean()),
        (
            {"reduce": "median", "measure": "seconds", "over": "epoch"},
            lambda group: group.seconds.median(),
        ),
        (
            {"reduce": "majority", "measure": "rating", "over": "epoch"},
            lambda group: mode(group.rating),
        ),
        ({"log": "seconds"}, lambda group: np.log(group.seconds).mean()),
        (
            {"map": "preference", "values": PREFERENCES},
            lambda group: group.preference.map(PREFERENCES).mean(),
        ),
        ({"map": "rating", "values": {1: 0, 2: 0, 3: 1}}, lambda group: (group.rating == 3).mean()),
    ],
)
def test_a_derived_measure_matches_pandas(compute_verdict, rows, derivation, oracle):
    test = {} if "over" in derivation else {"average_over": "epoch"}
    cell = estimate_derived(compute_verdict, rows, {"derived": derivation}, **test)
    means = rows.groupby(["model", "item"]).apply(oracle).groupby("model").mean()
    assert (cell.n, cell.estimate) == (40, pytest.approx(means["b"] - means["a"]))


def test_derivations_chain_and_a_missing_repeat_makes_the_reduction_missing(compute_verdict, rows):
    rows.loc[3, "seconds"] = np.nan
    derive = {
        "derived": {"log": "worst"},
        "worst": {"reduce": "max", "measure": "seconds", "over": "epoch"},
    }
    cell = estimate_derived(compute_verdict, rows, derive, missing="drop")
    worst = np.log(rows[rows.item != "q0"].groupby(["model", "item"]).seconds.max())
    assert (cell.n, cell.missing_rows) == (39, 1)
    assert cell.estimate == pytest.approx(worst["b"].mean() - worst["a"].mean())


@pytest.mark.parametrize(
    ("derivation", "value", "message"),
    [
        ({"log": "seconds"}, {"seconds": 0}, 'row 2: "seconds" is 0, expected a number above 0'),
        ({"pass_at": 2, **OVER_EPOCHS}, {"correct": 2}, "expected 0 or 1 for pass_at"),
        ({"map": "preference", "values": PREFERENCES}, {"preference": "C"}, "one of A, B, tie"),
        ({"map": "rating", "values": {1: 0, 2: 1}}, {}, '"rating" is 3, expected one of 1, 2'),
        ({"map": "rating", "values": {"1": 0, "1.0": 1}}, {}, '"1" and "1.0" .* match the same'),
        ({"pass_at": 6, **OVER_EPOCHS}, {}, '"epoch" has only 5 levels'),
        ({"reduce": "max", "measure": "correct", "over": "epochs"}, {}, 'Did you mean "epoch"'),
        ({"log": "derived"}, {}, "cyclic"),
        ({"log": "model"}, {}, "must be a measure or an attribute"),
        ({"log": "seconds", "over": "epoch"}, {}, r"derive\.derived"),
    ],
)
def test_an_invalid_derivation_or_input_is_refused(
    compute_verdict, rows, derivation, value, message
):
    for name, invalid in value.items():
        rows.loc[0, name] = invalid
    with pytest.raises(prereg.InputError, match=message):
        estimate_derived(compute_verdict, rows, {"derived": derivation}, average_over="epoch")


def test_a_mapped_value_must_be_a_valid_input_of_the_next_derivation(compute_verdict, rows):
    derive = {
        "win": {"map": "preference", "values": PREFERENCES},
        "any_win": {"at_least": 1, "measure": "win", "over": "epoch"},
    }
    test = {"measure": "any_win", "for_each": "model", "missing": "drop"}
    with pytest.raises(prereg.InputError, match=r'"win" is 0\.5, expected 0 or 1 for at_least'):
        compute_verdict(rows, [test], factors=["model", "epoch"], derive=derive)


def test_the_mean_of_rare_events_has_the_same_bound_as_their_average(compute_verdict, rows):
    rows["correct"] = (rows.index % 70 == 0) * 1
    tests = [
        {"measure": "rate", "where": {"model": "a"}},
        {"measure": "correct", "where": {"model": "a"}, "average_over": "epoch", "fixed": "epoch"},
    ]
    reduced, averaged = compute_verdict(
        rows.drop(columns="preference"),
        tests,
        factors=["model", "epoch"],
        derive={"rate": {"reduce": "mean", **OVER_EPOCHS}},
    ).cells
    assert reduced.ci_high == pytest.approx(averaged.ci_high)
    assert reduced.ci_high > 1 - 0.025 ** (1 / 40)


def test_rounding_keeps_a_derived_measure_within_its_range(compute_verdict, rows):
    rows = rows[rows.epoch < 3].drop(columns="preference")
    rows = rows.assign(seconds=rows.seconds.clip(0.01, 0.1))
    derive = {"mean": {"reduce": "mean", "measure": "seconds", "over": "epoch"}}
    (cell,) = compute_verdict(
        rows,
        [{"measure": "log", "where": {"model": "a"}}],
        factors=["model", "epoch"],
        derive=derive | {"log": {"log": "mean"}},
        ranges={"seconds": [0.01, 0.1]},
    ).cells
    means = rows[rows.model == "a"].groupby("item").seconds.mean()
    assert cell.estimate == pytest.approx(np.log(means).mean())


def test_classes_cannot_be_averaged(compute_verdict, rows):
    test = {"statistic": "mcc", "measure": "rating", "label": "correct", "for_each": "model"}
    with pytest.raises(prereg.InputError, match='Move "epoch" from `average_over`'):
        compute_verdict(rows, [test | {"average_over": "epoch"}], factors=["model", "epoch"])
    with pytest.raises(prereg.InputError, match="categories have no average"):
        prereg.mcc([[0, 1, 2], [2, 1, 0]], [0, 1, 2], average_over="seed")


def test_the_worst_case_of_a_difference_gives_the_baseline_its_missing_classes(compute_verdict):
    rows = pd.DataFrame(product(range(100), "ab"), columns=["item", "model"])
    rows["gold"] = rows.item % 5
    rows["guess"] = np.where(rows.item % 7 == 0, (rows.gold + 1) % 5, rows.gold)
    is_missing = (rows.model == "a") & (rows.item < 30)
    test = {"statistic": "mcc", "measure": "guess", "label": "gold", "missing": "drop"}
    (cell,) = compute_verdict(
        rows.assign(guess=rows.guess.mask(is_missing)),
        [test | {"where": {"model": "b"}, "minus": {"model": "a"}}],
        factors=["model"],
        attributes=["gold"],
        ranges={"guess": [0, 4]},
    ).cells
    restored = rows.assign(guess=rows.guess.mask(is_missing, rows.gold)).groupby("model")
    a, b = (metrics.matthews_corrcoef(group.gold, group.guess) for _, group in restored)
    assert cell.worst_case.lowest.estimate == pytest.approx(b - a)


def test_power_applies_the_current_derivation_to_the_pilot(tmp_path):
    plan = studies.write_compare_study(tmp_path, clusters=40, pilot=0.5)
    run, (test,) = plan["runs"]["eval"], plan["families"]["primary"]["tests"]
    run["derive"], test["measure"] = {"win": {"map": "score", "values": {0: 1, 1: 0}}}, "win"
    studies.write_plan(tmp_path, plan)
    results = pd.DataFrame(studies.generate_compare_rows(0, range(160)))
    results = results[results.item.isin(prereg.pilot(tmp_path).items["eval"])]
    results["score"] = (results.score + (results.model == "b") > 0.5) * 1
    prereg.pilot(tmp_path, results)
    run["derive"]["win"]["values"] = {0: 0, 1: 1}
    studies.write_plan(tmp_path, plan)
    means = results.groupby("model").score.mean()
    (gate,) = prereg.power(tmp_path, simulations=20).gates
    assert gate.effect == pytest.approx(means["b"] - means["a"])


def test_labels_are_not_read_as_numbers(compute_verdict, rows):
    derive = {"derived": {"map": "preference", "values": PREFERENCES}}
    with pytest.raises(prereg.InputError, match='"preference" holds labels'):
        estimate_derived(compute_verdict, rows, derive, measure="preference", average_over="epoch")


def test_changing_a_derivation_after_the_results_is_exploratory(tmp_path):
    plan = studies.write_compare_study(tmp_path)
    run, (test,) = plan["runs"]["eval"], plan["families"]["primary"]["tests"]
    run["derive"], test["measure"] = {"win": {"map": "score", "values": {0: 1, 1: 0}}}, "win"
    studies.write_plan(tmp_path, plan)
    prereg.lock(tmp_path)
    results = pd.DataFrame(studies.generate_compare_rows(0))
    prereg.import_results(tmp_path, results.assign(score=(results.model == "b") * 1))
    run["derive"]["win"]["values"] = {0: 0, 1: 1}
    studies.write_plan(tmp_path, plan)
    prereg.amend(tmp_path, reason="Reverse the map.")
    gates = [(g.verdict, g.standing, g.cell.estimate) for g in prereg.verdict(tmp_path).gates]
    assert gates == [("fail", "confirmatory", -1), ("pass", "exploratory", 1)]


def test_statistics_take_their_parameters_and_a_mapped_attribute(compute_verdict):
    rng = np.random.default_rng(1)
    gold = rng.integers(0, 3, 200)
    rows = pd.DataFrame(
        {
            "item": range(200),
            "gold": np.array(["low", "middle", "high"])[gold],
            "guess": np.where(rng.random(200) < 0.6, gold, rng.integers(0, 3, 200)),
            "score": gold + rng.normal(size=200),
        }
    )
    derive = {
        "level": {"map": "gold", "values": {"low": 0, "middle": 1, "high": 2}},
        "is_high": {"map": "gold", "values": {"low": 0, "middle": 0, "high": 1}},
    }
    tests = [
        {"statistic": "f1", "measure": "guess", "label": "level", "average": "macro"},
        {"statistic": "mcc", "measure": "guess", "label": "level"},
        {"statistic": "kappa", "measure": "guess", "against": "level", "weights": "quadratic"},
        {"statistic": "pearson", "measure": "score", "against": "level"},
        {"statistic": "quantile", "measure": "score", "quantile": 0.25},
        {"statistic": "tpr_at_fpr", "measure": "score", "label": "is_high", "fpr": 0.2},
    ]
    cells = compute_verdict(rows, tests, attributes=["gold"], derive=derive).cells
    false_rates, true_rates, _ = metrics.roc_curve(gold == 2, rows.score, drop_intermediate=False)
    expected = [
        metrics.f1_score(gold, rows.guess, average="macro"),
        metrics.matthews_corrcoef(gold, rows.guess),
        metrics.cohen_kappa_score(gold, rows.guess, weights="quadratic"),
        np.corrcoef(gold, rows.score)[0, 1],
        np.quantile(rows.score, 0.25),
        true_rates[false_rates <= 0.2].max(),
    ]
    assert [cell.estimate for cell in cells] == pytest.approx(expected)
    assert all(cell.ci_low < cell.estimate < cell.ci_high for cell in cells)


@pytest.fixture
def judge_study(tmp_path):
    """A locked study of a judge that favors model b, with labels in a run of their own."""
    plan = studies.write_compare_study(tmp_path, clusters=40)
    plan["runs"]["labels"] = plan["runs"]["eval"] | {
        "measures": ["label"],
        "labelled": {"label": 0.3},
    }
    family = plan["families"]["primary"]
    family["run"] = ["eval", "labels"]
    family["tests"][0] |= {"corrected_by": "label", "where": {"run": "eval", "model": "b"}}
    studies.write_plan(tmp_path, plan)
    topics = prereg.lock(tmp_path).labelled["labels"]["label"]
    rows = pd.DataFrame(studies.generate_compare_rows(0, range(160)))
    noise = np.random.default_rng(1).normal(0, 0.3, len(rows))
    rows = rows.assign(label=rows.score, score=rows.score + noise + (rows.model == "b"))
    rows["topic"] = [f"t{int(item[1:]) // 4}" for item in rows.item]
    prereg.import_results(tmp_path, rows[["item", "model", "score"]], run="eval")
    return tmp_path, rows, rows.topic.isin(topics)


def test_labels_of_another_run_remove_a_bias_and_only_the_drawn_ones_count(judge_study):
    study, rows, is_drawn = judge_study
    assert is_drawn.mean() == 0.3
    assert prereg.verdict(study).gates[0].verdict == "not_run"
    labels = rows.assign(label=np.where(is_drawn, rows.label, 100.0 * (rows.model == "b")))
    prereg.import_results(study, labels[["item", "model", "label"]], run="labels")
    (gate,) = prereg.verdict(study).gates
    by_model = rows.assign(label=rows.label.where(is_drawn)).groupby("model")
    a, b = (by_model.get_group(model).reset_index() for model in "ab")
    expected = prereg.mean(
        b.score - a.score, b.label - a.label, clusters=a.topic, seed=1, resamples=2000
    )
    assert (gate.verdict, gate.standing) == ("fail", "confirmatory")
    assert abs(gate.cell.estimate) < 0.3
    assert (gate.cell.estimate, gate.cell.ci_low) == pytest.approx(
        (expected.estimate, expected.ci_low), abs=1e-5
    )


def test_a_drawn_cluster_cannot_be_left_unlabelled(judge_study):
    study, rows, is_drawn = judge_study
    with pytest.raises(prereg.InputError, match='The labels "label" are incomplete: 1 of'):
        prereg.import_results(study, rows[is_drawn][["item", "model", "label"]][1:], run="labels")


def test_a_gate_with_too_few_labelled_clusters_is_refused_before_the_lock(tmp_path):
    plan = studies.write_compare_study(tmp_path, clusters=40)
    plan["runs"]["eval"] |= {"measures": ["score", "label"], "labelled": {"label": 0.1}}
    plan["families"]["primary"]["tests"][0]["corrected_by"] = "label"
    studies.write_plan(tmp_path, plan)
    with pytest.raises(prereg.InputError, match="6 labelled clusters, and the draw gives it 4"):
        prereg.lock(tmp_path)


def test_a_pilot_lists_its_labelled_clusters_and_power_needs_six(tmp_path):
    plan = studies.write_compare_study(tmp_path, clusters=80, pilot=0.25)
    plan["runs"]["eval"] |= {"measures": ["score", "label"], "labelled": {"label": 0.2}}
    plan["families"]["primary"]["tests"][0]["corrected_by"] = "label"
    studies.write_plan(tmp_path, plan)
    pilot = prereg.pilot(tmp_path)
    rows = pd.DataFrame(studies.generate_compare_rows(0, range(320)))
    rows = rows[rows.item.isin(pilot.items["eval"])]
    is_drawn = [f"t{int(item[1:]) // 4}" in pilot.labelled["eval"]["label"] for item in rows.item]
    (cell,) = prereg.pilot(tmp_path, rows.assign(label=rows.score.where(is_drawn))).cells
    means = rows.groupby("model").score.mean()
    assert cell.estimate == pytest.approx(means["b"] - means["a"])
    with pytest.raises(prereg.InputError, match="6 labelled clusters, and the draw gives it 4"):
        prereg.power(tmp_path)


def test_a_stack_ignores_labels_outside_the_drawn_clusters(tmp_path):
    plan = studies.write_compare_study(tmp_path)
    plan["runs"]["eval"] |= {
        "measures": ["score", "label"],
        "labelled": {"label": 0.5},
        "stacks": {"both": ["score", "label"]},
    }
    plan["families"]["primary"]["tests"][0]["measure"] = "both"
    studies.write_plan(tmp_path, plan)
    topics = prereg.lock(tmp_path).labelled["eval"]["label"]
    rows = pd.DataFrame(studies.generate_compare_rows(0))
    is_drawn = [f"t{int(item[1:]) // 4}" in topics for item in rows.item]
    prereg.import_results(tmp_path, rows.assign(label=rows.score.where(is_drawn, 100.0)))
    drawn = rows[is_drawn]
    means = drawn.groupby("model").score.mean() / drawn.score.std(ddof=0)
    (cell,) = prereg.verdict(tmp_path).cells
    assert cell.estimate == pytest.approx(2 * (means["b"] - means["a"]))


def test_an_equivalence_test_has_power_from_a_pilot(tmp_path):
    plan = studies.write_compare_study(tmp_path, clusters=60, pilot=0.3)
    plan["families"]["primary"]["tests"][0]["equivalence_margin"] = 2
    plan["gates"] = {"equivalent": {"families": ["primary"], "require": ["p < 0.05"]}}
    studies.write_plan(tmp_path, plan)
    rows = pd.DataFrame(studies.generate_compare_rows(0, range(240)))
    prereg.pilot(tmp_path, rows[rows.item.isin(prereg.pilot(tmp_path).items["eval"])])
    assert prereg.power(tmp_path, simulations=20).gates[0].power == 1


def test_an_equivalence_test_counts_its_concordant_seeds(compute_verdict, rows):
    rows = rows.rename(columns={"epoch": "seed"})[["item", "model", "seed", "seconds"]]
    test = {"measure": "seconds", "where": {"model": "a"}, "average_over": "seed"}
    tests = [test | {"equivalence_margin": 5}]
    assert compute_verdict(rows, tests, factors=["model", "seed"]).cells[0].concordant_seeds == 5


def test_a_gate_on_a_quantile_without_an_interval_is_refused_before_the_lock(compute_verdict):
    rows = pd.DataFrame({"item": range(368), "seconds": np.linspace(0, 1, 368)})
    tests = [{"statistic": "quantile", "quantile": 0.99, "measure": "seconds"}]
    gates = {"fast": {"require": ["ci_high < 2"]}}
    assert compute_verdict(rows, tests, gates=gates).confirms("fast")
    with pytest.raises(prereg.InputError, match=r"367 clusters are too few to bound the 0\.99"):
        compute_verdict(rows[1:], tests, gates=gates)
