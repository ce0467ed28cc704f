"""The mean of a 0/1 measure."""

from collections.abc import Sequence
from dataclasses import replace

from stats.estimators import mean
from stats.inference import InferenceMethods
from stats.sample import Options, Sample


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the inference methods of each of the `samples`.

    Raises:
        ValueError: a value is outside 0 to 1.
    """
    for sample in samples:
        invalid = sample.values[(sample.values < 0) | (sample.values > 1)]
        if invalid.size:
            raise ValueError(
                f"A proportion needs values from 0 to 1, and found {invalid[0]:g}. Use a mean."
            )
    return mean.build_methods([replace(sample, binary=True) for sample in samples], options)
