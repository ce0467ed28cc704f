"""The blocks of layers that an edit applies to: thirds of the model, or explicit lists."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.spec.layout import Level
from harness.task_api import schemas

THIRDS = ("early", "middle", "late")
NO_LAYER = "none"

_LAYERS = schemas.define_list(schemas.LAYER)

SCHEMA = {
    "blocks": {
        "type": ["array", "object"],
        "items": {"anyOf": [{"enum": THIRDS}, _LAYERS]},
        "additionalProperties": _LAYERS,
        "minItems": 1,
        "minProperties": 1,
        "default": THIRDS,
    },
    "leave_one_out": {"type": "boolean", "default": False},
}


class LayerBlocks:
    """The `blocks` and `leave_one_out` keys of `settings`."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        blocks, self.leave_one_out = settings["blocks"], settings["leave_one_out"]
        if isinstance(blocks, list):
            blocks = {b if isinstance(b, str) else ",".join(map(str, b)): b for b in blocks}
        self.by_name: Mapping[str, str | list[int]] = blocks
        if self.leave_one_out and any(isinstance(block, str) for block in blocks.values()):
            raise InputError("leave_one_out needs lists of layers, such as {late: [20, 21, 22]}.")

    def iter_factors(self) -> Iterator[dict[str, list[Level]]]:
        """Yield the levels of `block` to cross, with those of `left_out` within each."""
        if not self.leave_one_out:
            yield {"block": [*self.by_name]}
            return
        for name, layers in self.by_name.items():
            yield {"block": [name], "left_out": [NO_LAYER, *layers]}

    def get_layers(self, block: str, depth: int) -> list[int]:
        """Return the sorted layers of `block`, in a model of `depth` layers."""
        layers = self.by_name[block]
        if isinstance(layers, str):
            layers = _split_into_thirds(depth)[THIRDS.index(layers)]
        return sorted(map(int, layers))

    def check(self, depth: int, min_layers: int) -> None:
        """Raise InputError if a block exceeds `depth` layers, or has fewer than `min_layers`."""
        min_layers = max(min_layers, 2 if self.leave_one_out else 1)
        for block in self.by_name:
            layers = self.get_layers(block, depth)
            if len(layers) < min_layers or layers[-1] >= depth:
                raise InputError(
                    f'The block "{block}" has the layers {layers}. It needs at least {min_layers}, '
                    f"and the model's layers are 0 to {depth - 1}."
                )


@cache
def _split_into_thirds(depth: int) -> list[list[int]]:
    return [third.tolist() for third in np.array_split(range(depth), len(THIRDS))]
