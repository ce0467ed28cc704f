import numpy as np
import pytest
import scipy.stats

import prereg

QUICK = {"resamples": 999}


def get_width(result):
    return result.ci_high - result.ci_low


@pytest.mark.parametrize("level_count", [3, 8])
def test_dominant_level_effects_give_students_interval(level_count, rng):
    values = rng.normal(size=(level_count, 1)) + rng.normal(0, 0.01, (level_count, 200))
    result = prereg.mean(values, average_over="seed", **QUICK)
    expected = scipy.stats.ttest_1samp(values.mean(axis=1), 0)
    assert (result.ci_low, result.ci_high) == pytest.approx(expected.confidence_interval(), 1e-3)
    assert result.test == "inverted-interval"
    assert result.p == pytest.approx(max(expected.pvalue, 0.002), rel=0.01)


def test_few_unrelated_seeds_give_welchs_interval(rng):
    first, second = np.array([[0.0, 1, 2], [1.5, 0, 1.2]])[..., None] + rng.normal(0, 0.01, 200)
    jittered = first + rng.normal(0, 0.01, 200)
    result = prereg.mean(jittered, minus=second, average_over="seed", **QUICK)
    welch = scipy.stats.ttest_ind(jittered.mean(axis=1), second.mean(axis=1), equal_var=False)
    assert (result.ci_low, result.ci_high) == pytest.approx(welch.confidence_interval(), 1e-3)


def test_level_effect_on_both_terms_cancels(rng):
    first, second = 100 * np.arange(3)[:, None] + rng.normal(size=(2, 3, 200))
    assert get_width(prereg.mean(first, minus=second, average_over="template", **QUICK)) < 2


def test_independent_repeats_and_fixed_levels_add_nothing(rng):
    values = rng.normal(size=(3, 200))
    expected = prereg.mean(values.mean(axis=0), **QUICK)
    for name in ("epoch", "rollout"):
        assert prereg.mean(values, average_over=name, **QUICK) == expected
    assert prereg.mean(values, average_over="dose", fixed=True, **QUICK) == expected


def test_repeats_that_differ_count_as_random(rng):
    values = np.arange(3)[:, None] + rng.normal(size=(3, 200))
    epochs, seeds = (prereg.mean(values, average_over=name, **QUICK) for name in ("epoch", "seed"))
    assert epochs == seeds


def test_item_noise_is_not_counted_twice():
    values = np.random.default_rng(0).normal(size=(20, 30, 100))
    ratios = [
        get_width(prereg.mean(study, average_over="seed", **QUICK))
        / get_width(prereg.mean(study.mean(axis=0), **QUICK))
        for study in values
    ]
    assert 1 <= np.mean(ratios) < 1.15  # counting it twice gives 1.41


@pytest.mark.parametrize("statistic", [prereg.auc, prereg.spearman, prereg.pearson])
def test_other_statistics_add_the_variance_of_levels(statistic, rng):
    label = np.arange(600) % 2
    scores = np.array([0.0, 0.4, 0.8])[:, None] * label + rng.normal(size=(3, 600))
    random, fixed = (
        statistic(scores, label, average_over="seed", fixed=is_fixed, **QUICK)
        for is_fixed in (False, True)
    )
    assert random.estimate == fixed.estimate
    assert get_width(random) > 3 * get_width(fixed)


def test_equal_averages_are_tied():
    scores = np.array([[0.1, 0.2, 0.3], [0.3, 0.2, 0.1]] * 10).T
    assert prereg.auc(scores, np.arange(20) % 2, average_over="sample").estimate == 0.5
