"""The arms of a steering experiment. Each returns a unit vector for each layer of a block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from harness.spec.layout import Level
from harness.spec.requests import Vectors
from harness.tasks.directions import normalize_vectors, project_out


@dataclass(frozen=True, eq=False)
class ArmInputs:
    """`create_generator(name)` is the arm's RNG, and `read_states()` the item's unedited states."""

    fit: Mapping[str, Vectors]
    layers: list[int]
    replica: int
    create_generator: Callable[[Level], np.random.RandomState]
    read_states: Callable[[], Vectors]

    def get_fitted(self, name: str) -> Vectors:
        """Return the fitted direction `name` at `layers`."""
        return self.fit[name][self.layers]


@dataclass(frozen=True)
class Arm:
    """One kind of direction. With `per_item`, each item has a direction of its own."""

    build_vectors: Callable[[ArmInputs], Vectors]
    per_item: bool = False
    reads_states: bool = False
    min_layers: int = 1


def create_fitted_arm(name: str) -> Arm:
    """Return the arm that uses the fitted direction `name`."""
    return Arm(lambda inputs: inputs.get_fitted(name))


def draw_isotropic(inputs: ArmInputs) -> Vectors:
    """Return a uniformly random unit vector for each layer of `inputs`."""
    width = inputs.fit["pc1"].shape[1]
    return normalize_vectors(
        np.array([inputs.create_generator(layer).standard_normal(width) for layer in inputs.layers])
    )


def _shuffle_layers(inputs: ArmInputs) -> Vectors:
    generator = inputs.create_generator(",".join(map(str, inputs.layers)))
    while ((order := generator.permutation(inputs.layers)) == inputs.layers).any():
        pass
    return inputs.fit["pc1"].take(order, axis=0)


def _compute_radial(inputs: ArmInputs) -> Vectors:
    return normalize_vectors(inputs.read_states()[inputs.layers])


def _compute_signed_radial(inputs: ArmInputs) -> Vectors:
    radial = _compute_radial(inputs)
    return np.where(
        (radial * inputs.get_fitted("pc1")).sum(axis=1, keepdims=True) < 0, -radial, radial
    )


def _draw_random_sign(inputs: ArmInputs) -> Vectors:
    return inputs.get_fitted("pc1") * np.float32(inputs.create_generator("sign").choice([-1, 1]))


def _draw_scrambled_signs(inputs: ArmInputs) -> Vectors:
    pc1 = inputs.get_fitted("pc1")
    signs = [
        inputs.create_generator(layer).choice([-1, 1], pc1.shape[1]) for layer in inputs.layers
    ]
    return pc1 * np.array(signs, dtype=np.float32)


ZERO = "zero"

ARMS: Mapping[str, Arm] = {
    "pc1": create_fitted_arm("pc1"),
    "mean_difference": create_fitted_arm("mean_difference"),
    "candidate_gradient": create_fitted_arm("candidate_gradient"),
    "pc2": create_fitted_arm("pc2"),
    "radial": Arm(_compute_radial, per_item=True, reads_states=True),
    "signed_radial": Arm(_compute_signed_radial, per_item=True, reads_states=True),
    "shuffled_layer": Arm(_shuffle_layers, min_layers=2),
    "layer_reversed": Arm(lambda inputs: inputs.get_fitted("pc1")[::-1], min_layers=2),
    "isotropic": Arm(draw_isotropic),
    "orthogonal": Arm(lambda inputs: project_out(draw_isotropic(inputs), inputs.get_fitted("pc1"))),
    "random_sign": Arm(_draw_random_sign, per_item=True),
    "sign_scramble": Arm(_draw_scrambled_signs),
    ZERO: Arm(lambda inputs: 0 * inputs.get_fitted("pc1")),
}
