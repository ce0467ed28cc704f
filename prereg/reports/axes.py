"""The position of a value along an axis, and the values that get a tick."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

MARGIN = 0.06


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> Axis:
        defined = [value for value in values if value is not None] or [0.0]
        low, high = min(defined), max(defined)
        padding = MARGIN * max(high - low, 1e-6 * abs(high)) or 1.0
        return cls(low - padding, high + padding)

    def to_percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[float]:
        """Return at most five round values."""
        min_step = (self.high - self.low) / 5
        unit = 10.0 ** math.floor(math.log10(min_step))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= min_step * 0.999)
        return [
            n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]
