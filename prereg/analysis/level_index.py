"""An inverted index from a level to its rows, so that selecting a level needs no scan."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from harness.spec.layout import Indices, Level


class LevelIndex:
    """Indexes rows whose `codes` are indices into `levels`, or -1 for no level."""

    def __init__(self, levels: Sequence[Level], codes: NDArray[np.integer]) -> None:
        self.codes = codes
        # The type is part of the key, because 1, 1.0 and True are equal.
        self._level_codes = {(type(level), level): code for code, level in enumerate(levels)}
        self._order = np.argsort(codes, kind="stable")
        self._starts = codes[self._order].searchsorted(np.arange(len(levels) + 1)).tolist()

    def get_code(self, selector: object) -> int | None:
        """Return the code of `selector` if it is exactly one of the levels, or else None."""
        return self._level_codes.get((type(selector), selector))  # type: ignore[arg-type]

    def get_rows(self, code: int) -> Indices:
        """Return the sorted indices of the rows that have `code`."""
        return self._order[self._starts[code] : self._starts[code + 1]]
