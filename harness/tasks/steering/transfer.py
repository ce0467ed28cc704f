"""The transfer task: steer one model with another's direction, through a Procrustes map."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.spec.items import Item, Table
from harness.spec.requests import Vectors
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.task import Stage
from harness.tasks.directions import normalize_vectors, project_out
from harness.tasks.splits import WHOLE
from harness.tasks.steering.arms import ARMS, Arm, ArmInputs, create_fitted_arm, draw_isotropic
from harness.tasks.steering.base import EditKey, UnitEdit, define_arm_settings, get_split_fit
from harness.tasks.steering.sweep import Steering
from ledgers.tables import Arrays

# A singular value below this fraction of the largest is float32 rounding error in the states.
RANK_TOLERANCE = 1e-9


def _get_wrong_layer_directions(inputs: ArmInputs) -> Vectors:
    aligned = inputs.fit["aligned"]
    return np.roll(aligned, len(aligned) // 2, axis=0)[inputs.layers]


TRANSPORT_ARMS: Mapping[str, Arm] = {
    "aligned": create_fitted_arm("aligned"),
    # A uniformly random orthogonal map sends any unit vector to a uniformly random one.
    "random_map": Arm(draw_isotropic),
    "wrong_layer": Arm(_get_wrong_layer_directions),
    "orthogonal_direction": Arm(
        lambda inputs: inputs.fit["orthogonal"][inputs.layers, inputs.replica]
    ),
}


class Transfer(Steering):
    """`fit.run` has the source model's direction, and `native` this model's states and scale."""

    known_arms: ClassVar[Mapping[str, Arm]] = {**TRANSPORT_ARMS, **ARMS}
    schema: ClassVar[Mapping[str, Any]] = {
        **{key: piece for key, piece in Steering.schema.items() if key != "budget"},
        **define_arm_settings(known_arms, dict.fromkeys((*TRANSPORT_ARMS, "pc1"), 1), [-1, 1]),
        "native": schemas.NAME,
        "direction": {"enum": ["pc1", "mean_difference"], "default": "pc1"},
    }
    required = ("fit", "native")
    check_measures = (*Steering.check_measures, "carried_share")

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        super().__init__(settings, tables)
        if not self.source:
            raise InputError("transfer needs `fit: {run: NAME}`, the source model's steering run.")

    def get_native_run(self) -> str:
        return str(self.settings["native"])

    def get_fit_source_runs(self) -> Sequence[str]:
        return [str(self.source), self.get_native_run()]

    def build_fit_stages(self) -> list[Stage]:
        return [
            *self.build_eligibility_stages(),
            Stage(name="transport", role="fit", fit=self._fit_transport),
        ]

    def get_directions(self, context: Context, key: EditKey) -> Arrays:
        transported = context.fitted("transport")
        return transported and {**super().get_directions(context, key), **transported}

    def build_unit_edit(self, context: Context, key: EditKey) -> UnitEdit:
        edit, checks = super().build_unit_edit(context, key)
        if (shares := context.fitted("transport").get("carried_share")) is None:
            return UnitEdit(edit, {**checks, "carried_share": None})
        share = shares[self.blocks.get_layers(key.block, len(shares))].mean()
        return UnitEdit(edit, {**checks, "carried_share": float(share)})

    def _fit_transport(self, context: Context) -> Arrays:
        """Map the direction, with the unlabeled states that both runs kept as anchors."""
        runs = [context.run(name) for name in self.get_fit_source_runs()]
        source_items, target_items = (
            {_get_item_key(item): item for item in run.items("states")} for run in runs
        )
        shared = [key for key in target_items if key in source_items]
        if len(shared) < 2:
            return {}
        source = _stack_anchor_states(runs[0], [source_items[key] for key in shared])
        target = _stack_anchor_states(runs[1], [target_items[key] for key in shared])
        directions = get_split_fit(context, self.source, WHOLE)[self.settings["direction"]]
        replicas, mapped_layers = self.settings["arms"].get("orthogonal_direction", 1), []
        for layer, states in enumerate(target):
            source_layer = round(layer * (len(source) - 1) / max(len(target) - 1, 1))
            direction = directions[source_layer]
            generator = context.generator("orthogonal_direction", layer)
            others = normalize_vectors(generator.standard_normal((replicas, len(direction))))
            vectors = np.vstack([direction, project_out(others, direction)])
            mapped_layers.append(apply_procrustes(source[source_layer], states, vectors))
        mapped = np.array(mapped_layers)
        return {
            "aligned": normalize_vectors(mapped[:, 0]),
            "orthogonal": normalize_vectors(mapped[:, 1:]),
            "carried_share": np.square(mapped[:, 0]).sum(axis=1),
        }


def apply_procrustes(source: Vectors, target: Vectors, vectors: Vectors) -> NDArray[np.float64]:
    """Map `vectors` by the unique rank-r part of the Procrustes map from `source` to `target`."""
    (x_basis, x), (y_basis, y) = (
        np.linalg.qr((states - states.mean(axis=0, dtype=np.float64)).T)
        for states in (source, target)
    )
    # The cross-covariance is x_basis @ x @ y.T @ y_basis.T, so a small SVD gives the large one.
    left, values, right = np.linalg.svd(x @ y.T, full_matrices=False)
    selected = values > RANK_TOLERANCE * values[0]
    return np.asarray(vectors @ x_basis @ left[:, selected] @ right[selected] @ y_basis.T)


def _stack_anchor_states(run: Context, items: Sequence[Item]) -> Vectors:
    """Return the states of `items` in `run`, as layers x prompts x width."""
    readings = (reading for item in items for reading in run.readings("states", item))
    return np.stack([reading.arrays["states"] for reading in readings], axis=1)


def _get_item_key(item: Item) -> str:
    return repr([item.id, *(item[name] for name in ("question", "congruent", "conflict"))])
