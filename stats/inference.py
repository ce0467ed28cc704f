"""Apply a cell's interval and test to produce its result. These rules hold for every statistic:

- An interval of zero or infinite width is undefined.
- An interval is clipped to the values that the statistic can take.
- A sampled p is (k + 1) / (B + 1), never 0. An enumerated p is exact.
- A draw within rounding of the observed value counts as at least as extreme.
- Where no permutation test is valid, p is the level at which the default interval excludes the
  null value.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from stats.sample import UNBOUNDED, Alternative, Floats, Options, Range, Result

INVERSION = "inverted-interval"
EQUIVALENCE = "two-one-sided"
ROUNDING = 1e-13
MIN_CLUSTERS = 4  # for a bootstrap-t: with fewer, too many resamples repeat one cluster
NO_SPREAD = "the clusters agree, so their spread is unknown"

_MIN_TAIL = 1e-100
_THRESHOLD_TAIL = 0.1  # a threshold inside the interval at this tail gets p = 1, without a search

type Bounds = Callable[[float], tuple[float, float]]
"""Maps the error rate of each side (the tail) to the lower and upper endpoint of an interval."""

type HalfWidths = Callable[[float], tuple[float, float]]
"""Maps the tail to the distances from the estimate to the lower and the upper endpoint."""


class UndefinedMethodError(Exception):
    """A method is undefined for these data. The message gives the reason."""


@dataclass(frozen=True)
class Interval:
    """An interval at every level.

    resamples: the number of resamples behind it, or 0 if it is analytic
    dropped:   the number of resamples in which the statistic is undefined
    """

    bounds: Bounds
    resamples: int = 0
    dropped: int = 0

    def compute_endpoints(self, tail: float) -> tuple[float, float]:
        """Return the endpoints at `tail`.

        Sampled endpoints are rounded to 7 digits of the width, so that rounding error cannot
        move an endpoint of 0 above 0.
        """
        low, high = map(float, self.bounds(tail))
        if not self.resamples or not 0 < high - low < math.inf:
            return low, high
        digits = 7 - math.floor(math.log10(high - low))
        return round(low, digits) + 0.0, round(high, digits) + 0.0

    def map_half_widths(
        self, estimate: float, transform: Callable[[float, float], float]
    ) -> Interval:
        """Return the interval with half-widths `transform(half_width, tail)` about `estimate`."""

        def compute_bounds(tail: float) -> tuple[float, float]:
            low, high = self.bounds(tail)
            lower, upper = transform(estimate - low, tail), transform(high - estimate, tail)
            return estimate - lower, estimate + upper

        return replace(self, bounds=compute_bounds)


@dataclass(frozen=True)
class PValue:
    """A p-value, its Monte Carlo standard error, and the minimum that the test can return."""

    p: float
    error: float = 0.0
    minimum: float = 0.0


@dataclass(frozen=True)
class InferenceMethods:
    """A cell's estimate, and its intervals and tests by name. Each is computed on demand.

    intervals:     the first is the default
    tests:         the first that is not None is the default, or else the inverted interval
    limits:        the values that the estimate can take
    weaker_tests:  tests that are used only by name
    why_undefined: the reason to report if `estimate` is not finite
    null_value:    set where the data determine it
    influence:     returns the influence values of the first margin's clusters. Without it, a
                   random factor adds its whole variance, item noise included.
    """

    estimate: float
    intervals: Mapping[str, Callable[[], Interval]]
    tests: Mapping[str, Callable[[], PValue] | None] = field(default_factory=dict)
    limits: Range = UNBOUNDED
    weaker_tests: Mapping[str, Callable[[], PValue] | None] = field(default_factory=dict)
    why_undefined: str = "the statistic is undefined for these data"
    null_value: float | None = None
    influence: Callable[[], Floats] | None = None

    def map_default_interval(self, transform: Callable[[Interval], Interval]) -> InferenceMethods:
        """Return these methods with `transform` applied to the default interval."""
        name, build = next(iter(self.intervals.items()))
        return replace(self, intervals={**self.intervals, name: lambda: transform(build())})


def run_inference(methods: InferenceMethods, options: Options) -> Result:
    """Return the result of the interval and the test in `methods` that `options` names."""
    if not math.isfinite(methods.estimate):
        return Result(None, reason=methods.why_undefined)

    @cache
    def get_interval(name: str) -> Interval:
        interval = methods.intervals[name]()
        if options.inflation == 1:
            return interval
        return interval.map_half_widths(
            methods.estimate, lambda half_width, _: half_width * options.inflation
        )

    default_interval = next(iter(methods.intervals))
    result = Result(methods.estimate, null_value=methods.null_value)
    undefined_by_reason: dict[str, list[str]] = defaultdict(list)

    if options.interval != "none" or options.thresholds:
        name = default_interval if options.interval in ("default", "none") else options.interval
        try:
            interval = get_interval(name)
            with_interval = _add_interval(result, name, interval, methods.limits, options.alpha / 2)
            result = result if options.interval == "none" else with_interval
            result = _add_threshold_p(result, interval, options)
        except UndefinedMethodError as error:
            undefined_by_reason[str(error)].append(f"{name} interval")

    if options.test != "none":
        tests = {name: test for name, test in methods.tests.items() if test}
        null = options.null_value if methods.null_value is None else methods.null_value
        if options.equivalence_margin:
            tests = {
                EQUIVALENCE: lambda: run_equivalence_test(
                    get_interval(default_interval), null, options
                )
            }
        tests.setdefault(
            INVERSION,
            lambda: invert_interval(get_interval(default_interval), null, options.alternative),
        )
        tests.update((name, test) for name, test in methods.weaker_tests.items() if test)
        name = next(iter(tests)) if options.test == "default" else options.test
        try:
            if name not in tests:
                raise UndefinedMethodError(
                    "it is not valid for these clusters, terms and null value"
                )
            p_value = tests[name]()
            result = replace(
                result, test=name, p=p_value.p, p_error=p_value.error, least_p=p_value.minimum
            )
        except UndefinedMethodError as error:
            undefined_by_reason[str(error)].append(
                "p" if name in (INVERSION, EQUIVALENCE) else f"{name} p"
            )
    reasons = [f"no {' or '.join(names)}: {text}" for text, names in undefined_by_reason.items()]
    return replace(result, reason="; ".join(reasons)) if reasons else result


def _add_interval(
    result: Result, name: str, interval: Interval, limits: Range, tail: float
) -> Result:
    def clip_endpoints(probability: float) -> tuple[float, float]:
        low, high = interval.compute_endpoints(probability)
        return max(low, limits[0]), min(high, limits[1])

    low, high = clip_endpoints(tail)
    if not math.isfinite(high - low):
        raise UndefinedMethodError(
            "too few clusters differ, or there are too few resamples, to bound it"
        )
    if high - low <= ROUNDING * (abs(low) + abs(high)):
        raise UndefinedMethodError(NO_SPREAD)
    error = 0.0
    if interval.resamples:
        # The standard error of the sampled share of draws beyond an endpoint.
        step = _compute_binomial_error(tail, interval.resamples)
        shifted = [*clip_endpoints(max(tail - step, _MIN_TAIL)), *clip_endpoints(tail + step)]
        shifts = [abs(new - old) for new, old in zip(shifted, (low, high) * 2, strict=True)]
        error = min(max(shifts[0] + shifts[2], shifts[1] + shifts[3]) / 2, high - low)
    return replace(
        result,
        ci_low=low,
        ci_high=high,
        interval=name,
        ci_error=error,
        dropped_resamples=interval.dropped,
    )


def _add_threshold_p(result: Result, interval: Interval, options: Options) -> Result:
    if not options.thresholds:
        return result
    tail = max(options.alpha / 2, _THRESHOLD_TAIL)
    low, high = interval.compute_endpoints(tail)
    p_values = tuple(
        1.0
        if low <= threshold <= high
        else invert_interval(interval, threshold, "two-sided", tail).p
        for threshold in options.thresholds
    )
    minimum = 2 / (interval.resamples + 1) if interval.resamples else 0.0
    return replace(result, threshold_p=p_values, least_threshold_p=minimum)


def invert_interval(
    interval: Interval, null: float, alternative: Alternative, max_tail: float = 1.0
) -> PValue:
    """Return the smallest level at which `interval` excludes `null` on the side of `alternative`.

    max_tail: the tail at which the search starts
    """

    def is_rejected(tail: float) -> bool:
        low, high = interval.compute_endpoints(tail)
        return (alternative != "less" and low > null) or (alternative != "greater" and high < null)

    side_count = 2 if alternative == "two-sided" else 1
    min_tail = 1 / (interval.resamples + 1) if interval.resamples else _MIN_TAIL
    # Descend from the top, so that an extreme quantile is trusted only after all milder ones.
    retained = rejected = min(max_tail, 1 / side_count)
    while retained > min_tail and is_rejected(retained := retained * min(0.25, 1e4 * retained)):
        rejected = retained
    for _ in range(18 if interval.resamples else 32):
        middle = math.sqrt(retained) * math.sqrt(rejected)
        retained, rejected = (retained, middle) if is_rejected(middle) else (middle, rejected)
    tail = max(rejected, min_tail)
    if not interval.resamples:
        return PValue(side_count * tail)
    error = _compute_binomial_error(tail, interval.resamples)
    return PValue(side_count * tail, side_count * error, side_count * min_tail)


def run_equivalence_test(interval: Interval, null: float, options: Options) -> PValue:
    """Return the larger p of the two one-sided tests at `null` -/+ `options.equivalence_margin`."""
    margin = options.equivalence_margin or 0.0
    above = invert_interval(interval, null - margin, "greater", 0.5)
    below = invert_interval(interval, null + margin, "less", 0.5)
    larger = max(above, below, key=lambda p_value: p_value.p)
    # An estimate outside the margin is rejected at no level.
    return larger if larger.p < 0.5 else replace(larger, p=1.0)


def compute_permutation_p(extreme_count: int, draw_count: int, enumerated: bool) -> PValue:
    """Return the p-value when `extreme_count` of `draw_count` draws are at least as extreme."""
    if enumerated:
        return PValue(extreme_count / draw_count, minimum=1 / draw_count)
    p = (extreme_count + 1) / (draw_count + 1)
    return PValue(p, _compute_binomial_error(p, draw_count), 1 / (draw_count + 1))


def build_interval(estimate: float, half_widths: HalfWidths, resamples: int = 0) -> Interval:
    """Return the interval that extends by `half_widths` below and above `estimate`."""

    def compute_bounds(tail: float) -> tuple[float, float]:
        lower, upper = half_widths(tail)
        return estimate - lower, estimate + upper

    return Interval(compute_bounds, resamples)


def combine_intervals(*intervals: Interval) -> Interval:
    """Return the union of `intervals` at each level."""

    def compute_bounds(tail: float) -> tuple[float, float]:
        lows, highs = zip(*(interval.bounds(tail) for interval in intervals), strict=True)
        return min(lows), max(highs)

    return Interval(
        compute_bounds, max(i.resamples for i in intervals), max(i.dropped for i in intervals)
    )


def should_enumerate_flips(cluster_count: int, options: Options) -> bool:
    """Return whether 2^cluster_count <= options.resamples."""
    return cluster_count < options.resamples.bit_length()


def compute_min_flip_p(cluster_count: int, options: Options) -> float:
    """Return the smallest p that flipping `cluster_count` clusters can give."""
    return max(math.ldexp(count_sides(options), -cluster_count), 1 / (options.resamples + 1))


def count_flips(cluster_count: int, options: Options) -> int:
    """Return the number of sign patterns to evaluate for `cluster_count` clusters."""
    enumerated = should_enumerate_flips(cluster_count, options)
    return 1 << cluster_count if enumerated else options.resamples


def compute_flip_p(extreme_count: int, cluster_count: int, options: Options) -> PValue:
    """Return the p-value of a test that assigns each cluster one of two states."""
    p_value = compute_permutation_p(
        extreme_count,
        count_flips(cluster_count, options),
        should_enumerate_flips(cluster_count, options),
    )
    return replace(p_value, minimum=compute_min_flip_p(cluster_count, options))


def count_sides(options: Options) -> int:
    """Return the number of sides of `options.alternative`."""
    return 2 if options.alternative == "two-sided" and not options.equivalence_margin else 1


def _compute_binomial_error(share: float, draw_count: int) -> float:
    return math.sqrt(share * (1 - share) / draw_count)
