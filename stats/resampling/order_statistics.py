"""Order statistics of resamples. Most intervals read only the tails, so those are sorted first."""

from functools import cached_property

import numpy as np

from stats.resampling.rng import compile_kernel
from stats.sample import Floats

# The 16 lowest and the 16 highest of 256 draws delimit about 6% of all draws at each end.
_PILOT, _PILOT_TAIL = 256, 16


class OrderStatistics:
    """The draws that are not NaN, in ascending order."""

    def __init__(self, draws: Floats) -> None:
        self._draws = draws
        pilot, tails = np.sort(draws[:_PILOT]), np.empty(len(draws))
        depth = min(_PILOT_TAIL, len(pilot) - 1)
        copied_count, self._low, self._count = _gather_tails(
            draws, pilot[depth], pilot[-1 - depth], tails
        )
        self._tails = np.sort(tails[:copied_count])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rank: int) -> float:
        if rank < self._low:
            return float(self._tails[rank])
        if self._count - rank <= len(self._tails) - self._low:
            return float(self._tails[rank - self._count])
        return float(self._sorted_draws[rank])

    @cached_property
    def _sorted_draws(self) -> Floats:
        return np.sort(self._draws)


@compile_kernel
def _gather_tails(draws: Floats, low: float, high: float, tails: Floats) -> tuple[int, int, int]:
    """Copy the draws outside (`low`, `high`). Return the copied, low and non-NaN counts."""
    copied_count = low_count = defined_count = 0
    for draw in draws:
        tails[copied_count] = draw
        copied_count += (draw <= low) | (draw >= high)
        low_count += draw <= low
        defined_count += draw == draw
    return copied_count, low_count, defined_count
