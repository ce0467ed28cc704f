"""A cell's results in many simulated studies, and their projection to other effects and sizes.

The trials go through the same statistics as a verdict. To search for the effect or the number of
clusters that gives 80% power, they are shifted and rescaled instead of being simulated again.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import batched, islice

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from prereg.analysis.families import evaluate_samples
from prereg.analysis.scenarios import Scenario
from stats.sample import Floats, Options, Result

BATCH_TRIALS = 128


@dataclass(frozen=True, eq=False)
class Trials:
    """Each array has one entry for each trial, and is NaN where the figure is undefined.

    truth:       the true value of the statistic
    error_ratio: the factor by which the errors must still be scaled, to match the requested design
    threshold_p: the interval's p-value at each of `options.thresholds`
    """

    options: Options
    cluster_count: int
    truth: float
    error_ratio: float
    estimate: Floats
    ci_low: Floats
    ci_high: Floats
    null_value: Floats
    p: Floats
    min_p: Floats
    threshold_p: dict[float, Floats]
    min_threshold_p: Floats

    @property
    def standard_error(self) -> float:
        """Return the standard deviation of the estimate in the requested design."""
        defined = self.estimate[np.isfinite(self.estimate)]
        return float(defined.std()) * self.error_ratio if defined.size else 0.0

    def project(self, truth: float, error_scale: float) -> Trials:
        """Return the trials at the true value `truth`, with errors times `error_scale`."""
        ratio = self.error_ratio * error_scale
        if ratio == 1 and truth == self.truth:
            return self
        estimate, ci_low, ci_high = (
            truth + ratio * (values - self.truth)
            for values in (self.estimate, self.ci_low, self.ci_high)
        )
        moved = replace(
            self, truth=truth, error_ratio=1.0, estimate=estimate, ci_low=ci_low, ci_high=ci_high
        )
        p = _rescale_p(
            self.p, self.min_p, self._compute_model_test_p(), moved._compute_model_test_p()
        )
        threshold_p = {
            threshold: _rescale_p(
                p_values,
                self.min_threshold_p,
                self._compute_model_p(threshold, "two-sided"),
                moved._compute_model_p(threshold, "two-sided"),
            )
            for threshold, p_values in self.threshold_p.items()
        }
        return replace(moved, p=p, threshold_p=threshold_p)

    def _compute_model_test_p(self) -> Floats:
        if margin := self.options.equivalence_margin:
            above = self._compute_model_p(self.null_value - margin, "greater")
            return np.maximum(above, self._compute_model_p(self.null_value + margin, "less"))
        return self._compute_model_p(self.null_value, self.options.alternative)

    def _compute_model_p(self, null_value: Floats | float, alternative: str) -> Floats:
        """Return the p-values of a t test whose standard errors are those of the intervals."""
        degrees_of_freedom = max(self.cluster_count - 1, 1)
        critical_value = stdtrit(degrees_of_freedom, 1 - self.options.alpha / 2)
        distance = self.estimate - null_value
        endpoint = np.where(distance > 0, self.ci_low, self.ci_high)
        errors = np.abs(endpoint - self.estimate) / critical_value
        t = distance / np.where(errors > 0, errors, self.standard_error or np.nan)
        if alternative == "two-sided":
            return np.asarray(2 * stdtr(degrees_of_freedom, -np.abs(t)))
        return np.asarray(stdtr(degrees_of_freedom, t if alternative == "less" else -t))


def simulate_trials(scenario: Scenario, cluster_count: int, trial_count: int) -> Trials:
    """Evaluate `trial_count` samples of `scenario`, for a study of `cluster_count` clusters."""
    options = scenario.options
    stream = scenario.draw_samples(cluster_count, options.seed)
    results: list[Result] = []
    for batch in batched(islice(stream.samples, trial_count), BATCH_TRIALS, strict=False):
        results += evaluate_samples(scenario.statistic, list(batch), options)
        cluster_count = min(int(margin.max(initial=0)) + 1 for margin in batch[0].clusters)

    def collect_field(values: Iterable[float | None]) -> Floats:
        return np.array(list(values), dtype=float)

    null_values = (options.null_value if r.null_value is None else r.null_value for r in results)
    return Trials(
        options=options,
        cluster_count=cluster_count,
        truth=stream.truth,
        error_ratio=stream.error_ratio,
        estimate=collect_field(r.estimate for r in results),
        ci_low=collect_field(r.ci_low for r in results),
        ci_high=collect_field(r.ci_high for r in results),
        null_value=collect_field(null_values),
        p=collect_field(r.p for r in results),
        min_p=collect_field(r.least_p for r in results),
        threshold_p={
            value: collect_field(r.threshold_p[index] if r.threshold_p else None for r in results)
            for index, value in enumerate(options.thresholds)
        },
        min_threshold_p=collect_field(r.least_threshold_p for r in results),
    )


def _rescale_p(p: Floats, min_p: Floats, model_before: Floats, model_after: Floats) -> Floats:
    """Scale `p` as the t model's p changed. A p at either of its limits has no usable scale."""
    is_informative = (p > 2 * min_p) & (p < 1) & (model_before > 0)
    ratio = np.divide(p, model_before, out=np.ones(p.shape), where=is_informative)
    return np.where(np.isnan(p), np.nan, np.clip(ratio * model_after, min_p, 1.0))
