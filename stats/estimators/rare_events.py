"""Upper bounds that allow for a cluster of rare events that the sample missed.

Twenty clusters miss a kind of cluster that makes up 5% of the population in 36% of samples, and
nothing in those samples shows it. So while events are rare, a bound includes a pseudo-cluster in
which every item is an event. Its weight declines slowly enough that a bound never falls when the
count of events rises.
"""

import math

from scipy.special import betaincinv

from stats.inference import Interval, build_interval, combine_intervals
from stats.sample import Range

_EVENT_CLUSTERS = 8  # the weight is 0 once the events would fill this many clusters
_OPPOSITE_SHARE = 0.15  # or once this share of the items differs in the opposite direction


def compute_pseudo_weight(share: float, opposite_share: float, cluster_count: int) -> float:
    """Return the pseudo-cluster's weight, relative to the whole sample.

    share:          the share of items that are events
    opposite_share: in a difference, the share of items with the opposite sign
    """
    remaining = 1 - share * cluster_count / _EVENT_CLUSTERS - opposite_share / _OPPOSITE_SHARE
    return max(remaining, 0.0) / cluster_count


def compute_upper_bound(share: float, size: float, pseudo_weight: float, tail: float) -> float:
    """Return the upper bound of `share` at `tail`, given its effective sample `size`.

    The bound is from the beta distribution with the mean and variance of a Dirichlet bootstrap
    that has one added event of `pseudo_weight`. With a weight of 1 / size, it is Clopper-Pearson's.
    """
    if share >= 1 or size <= 0:
        return 1.0
    mean = (share + pseudo_weight) / (1 + pseudo_weight)
    squares = (
        share * (1 - share) / size
        + pseudo_weight * (mean - share) ** 2
        + (pseudo_weight * (1 - mean)) ** 2
    )
    variance = squares / ((1 + pseudo_weight) * (1 + 2 * pseudo_weight))
    if not 0 < variance < mean * (1 - mean):
        return 1.0
    concentration = mean * (1 - mean) / variance - 1
    return 1 - float(betaincinv((1 - mean) * concentration, mean * concentration, tail))


def widen_near_limits(
    interval: Interval, estimate: float, span: Range, no_effect: float, cluster_count: int
) -> Interval:
    """Return `interval`, widened by a pseudo-cluster where `estimate` is near an end of `span`.

    The distance from that end, relative to the distance of `no_effect`, is the share of events.
    """

    def compute_half_width(end: float, tail: float) -> float:
        scale = abs(end - no_effect) or span[1] - span[0]
        if not math.isfinite(scale):
            return 0.0
        share = min(abs(end - estimate) / scale, 1.0)
        weight = compute_pseudo_weight(share, 0.0, cluster_count)
        return scale * (compute_upper_bound(share, math.inf, weight, tail) - share) if weight else 0

    floor = build_interval(
        estimate,
        lambda tail: (compute_half_width(span[1], tail), compute_half_width(span[0], tail)),
    )
    return combine_intervals(interval, floor)
