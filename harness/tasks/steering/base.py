"""The base of the steered tasks: the fit, the grid of arms and doses, and each row's edit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from harness.errors import InputError
from harness.models.prompter import PromptAndAnswers
from harness.spec.items import Item, Table
from harness.spec.layout import ITEMS, Grid, Level
from harness.spec.requests import (
    NAMED_POSITIONS,
    OPERATIONS,
    Edit,
    Ids,
    Request,
    Vectors,
    resolve_positions,
)
from harness.spec.rows import Row
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.task import Stage, Task
from harness.tasks.conflicts import Conflicts
from harness.tasks.directions import fit_directions, normalize_vectors
from harness.tasks.splits import WHOLE, Splits
from harness.tasks.steering.arms import ARMS, ZERO, Arm, ArmInputs
from harness.tasks.steering.layer_blocks import NO_LAYER, SCHEMA, LayerBlocks
from ledgers.tables import Arrays

GRADIENT = "candidate_gradient"
NORM_TOLERANCE = 1e-5


class EditLevels(NamedTuple):
    """The levels of every factor of the grid but the dose."""

    seed: int
    block: str
    left_out: Level
    arm: str
    replica: int

    @classmethod
    def from_mapping(cls, levels: Mapping[str, Any]) -> EditLevels:
        """Return the fields of this class from `levels`, in which `left_out` is optional."""
        left_out = levels.get("left_out", NO_LAYER)
        return cls(levels["seed"], levels["block"], left_out, levels["arm"], levels["replica"])


class EditKey(NamedTuple):
    """All that determines an edit but its dose. Only some arms depend on `item` and `prompt`."""

    seed: int
    block: str
    left_out: Level
    arm: str
    replica: int
    fold: int
    item: Item | None
    prompt: int


class UnitEdit(NamedTuple):
    """An `edit` at dose 1, which is None where there is no direction of unit length.

    `checks` are the measures that depend only on the edit: its `fold`, its `norm_error`, and as
    `polarity` the share of its layers whose sign is determined.
    """

    edit: Edit | None
    checks: Mapping[str, float | None]


def define_arm_settings(
    arms: Mapping[str, Arm], default: dict[str, int], doses: list[float]
) -> Any:
    """Return the schemas of `arms` and `doses`, with the defaults `default` and `doses`."""
    replicas = schemas.define_object(dict.fromkeys(arms, schemas.define_count()), default) | {
        "minProperties": 1
    }
    return {"arms": replicas, "doses": schemas.define_list({"type": "number"}, doses)}


class SteeringBase(Conflicts):
    """A steered task. A subclass reads each item's unedited prompts in a stage named "clean"."""

    schema: ClassVar[Mapping[str, Any]] = {
        **Conflicts.schema,
        **SCHEMA,
        "budget": schemas.NAME,
        "operation": {"enum": list(OPERATIONS)},
        "positions": {
            "description": f"one of {', '.join(NAMED_POSITIONS)}, or a list of prompt indices",
            "anyOf": [{"enum": list(NAMED_POSITIONS)}, schemas.define_list({"type": "integer"})],
        },
    }
    known_arms: ClassVar[Mapping[str, Arm]] = ARMS

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        super().__init__(settings, tables)
        self.blocks, self.splits = LayerBlocks(settings), Splits.from_settings(settings["fit"])
        self.arms = {name: arm for name, arm in self.known_arms.items() if name in settings["arms"]}
        self.reads_states = any(arm.reads_states for arm in self.arms.values())
        self.source: str | None = settings["fit"].get("run")
        self.budget: str | None = settings.get("budget")
        self.operation, positions = (
            settings.get("operation", "add"),
            settings.get("positions", "last"),
        )
        self.positions: Any = positions if isinstance(positions, str) else tuple(positions)

    def get_earlier_runs(self) -> Sequence[str]:
        return list(dict.fromkeys([*self.get_fit_source_runs(), *filter(None, [self.budget])]))

    def check_earlier(self, name: str, task: Task | None) -> None:
        if not isinstance(task, SteeringBase) or task.source:
            raise InputError(f'the run "{name}" fits no directions. Name a steering run that does.')
        if name == self.get_native_run() and GRADIENT in self.arms and GRADIENT not in task.arms:
            raise InputError(f'the run "{name}" fits no {GRADIENT}. Add that arm to it.')
        if name == self.budget and self._get_split_key() != task._get_split_key():
            raise InputError(f'`budget` needs the items, clusters and `fit` of the run "{name}".')

    def check(self, context: Context) -> None:
        model = context.prompter()
        self.blocks.check(model.layers, max(arm.min_layers for arm in self.arms.values()))
        for name in filter(None, (self.get_native_run(), self.budget)):
            directions = context.run(name).fitted("states").get(f"{WHOLE}/pc1")
            if directions is not None and directions.shape != (model.layers, model.width):
                raise InputError(
                    f'The run "{name}" has directions of the shape {directions.shape}, expected '
                    f"{model.layers, model.width}. The task `transfer` maps directions from one "
                    "model to another."
                )

    def get_native_run(self) -> str | None:
        """Return the earlier run that fitted this model's directions, if this one does not."""
        return self.source

    def build_fit_stages(self) -> list[Stage]:
        """Return the stages that precede any edit of a test item."""
        states = Stage(
            name="states",
            role="fit",
            when=self.screen,
            requests=self._build_paired_requests,
            keep=True,
            fit=self._fit_directions,
            work=(2, 0),
        )
        stages = self.build_eligibility_stages()
        return stages if self.source else [*stages, states]

    def build_grid(self) -> Grid:
        """Return the grid of arms, replicas, blocks, doses and seeds."""
        shared = {"dose": self.settings["doses"], "seed": range(self.splits.seeds)}
        grids = [
            Grid.crossing(arm=[arm], replica=range(self.settings["arms"][arm]), **shared, **block)
            for arm in self.arms
            for block in self.blocks.iter_factors()
        ]
        return sum(grids[1:], grids[0])

    def get_captured_layers(self, context: Context) -> Ids:
        """Return the layers whose unedited states the arms read."""
        return tuple(range(context.prompter().layers)) if self.reads_states else ()

    def encode_edited_prompt(
        self, context: Context, item: Item, side: str | None
    ) -> PromptAndAnswers:
        """Return `encode_question`, and check that `positions` lie within that prompt."""
        prompt, answers = self.encode_question(context, item, side)
        resolve_positions(self.positions, len(prompt))
        return prompt, answers

    def get_edit_key(
        self, context: Context, item: Item, levels: EditLevels, prompt: int = 0
    ) -> EditKey:
        """Return the key of the edit of `item` at `levels`, for clean request number `prompt`."""
        fold = self.splits.get_fold(context, item, levels.seed)
        if self.arms[levels.arm].per_item:
            return EditKey(*levels, fold, item, prompt)
        return EditKey(*levels, fold, None, 0)

    def build_edit(self, row: Row, context: Context) -> Edit | None:
        """Return the edit of `row` at its dose, if its arm has one."""
        key = self.get_edit_key(context, row.item, EditLevels.from_mapping(row.at))
        edit = context.call_cached(self.build_unit_edit, key).edit
        return edit and replace(edit, scale=row["dose"])

    def build_unit_edit(self, context: Context, key: EditKey) -> UnitEdit:
        """Return the edit `key` at dose 1, with its checks."""
        if not (fit := self.get_directions(context, key)):
            return UnitEdit(None, {"fold": key.fold, "norm_error": None, "polarity": None})
        layers, vectors = self._build_vectors(context, key, fit)
        norm_error, polarity = _compute_norm_error(key, vectors), fit["polarity"][layers].mean()
        checks = {"fold": key.fold, "norm_error": norm_error, "polarity": float(polarity)}
        if norm_error > NORM_TOLERANCE:
            return UnitEdit(None, checks)
        scaled_vectors = fit["scale"][layers, None] * vectors
        return UnitEdit(
            Edit(tuple(layers), scaled_vectors, 1.0, self.operation, self.positions), checks
        )

    def get_directions(self, context: Context, key: EditKey) -> Arrays:
        """Return the fit of the split of `key`, which is empty if too few items were eligible."""
        name = self.splits.format_name(key.seed, key.fold)
        fit = context.call_cached(get_split_fit, self.get_native_run(), name)
        if fit and self.budget:
            budget = context.call_cached(get_split_fit, self.budget, name)
            return budget and {**fit, "scale": budget["scale"]}
        return fit

    def _build_vectors(
        self, context: Context, key: EditKey, fit: Arrays
    ) -> tuple[list[int], Vectors]:
        layers, item = self.blocks.get_layers(key.block, len(fit["scale"])), key.item
        stream_name: list[Level] = [key.arm, key.seed, key.fold, key.replica]
        stream_name += [item.id] if item else []

        def read_states() -> Vectors:
            assert item is not None
            return context.readings("clean", item)[key.prompt].arrays["states"]

        create_generator = partial(context.generator, *stream_name)
        inputs = ArmInputs(fit, layers, key.replica, create_generator, read_states)
        selected = [index for index, layer in enumerate(layers) if layer != key.left_out]
        vectors = self.arms[key.arm].build_vectors(inputs)
        return [layers[index] for index in selected], vectors[selected]

    def _build_paired_requests(self, row: Row, context: Context) -> list[Request]:
        layers = tuple(range(context.prompter().layers))
        congruent = Request(self.encode_question(context, row.item, "congruent")[0], capture=layers)
        prompt, (parametric, contextual) = self.encode_question(context, row.item, "conflict")
        gradient = (contextual[0], parametric[0]) if GRADIENT in self.arms else None
        return [congruent, replace(congruent, prompt=prompt, gradient=gradient)]

    def _fit_directions(self, context: Context) -> dict[str, Vectors]:
        items = context.items("states")
        pairs = [[reading.arrays for reading in context.readings("states", i)] for i in items]
        differences = np.array([a["states"] - b["states"] for a, b in pairs])
        gradients = np.array(
            [conflict["gradient"] for _, conflict in pairs if GRADIENT in self.arms]
        )
        masks = {split.name: split.training for split in self.splits.iter_splits(context, items)}
        arrays: dict[str, Vectors] = {}
        for name, training in ({WHOLE: np.ones(len(items), dtype=bool)} | masks).items():
            # A centered component needs two items. With fewer, the effects are undefined.
            if training.sum() > 1:
                fit = fit_directions(differences[training])
                if GRADIENT in self.arms:
                    fit[GRADIENT] = -normalize_vectors(gradients[training].mean(axis=0))
                arrays |= {f"{name}/{key}": array for key, array in fit.items()}
        return arrays

    def _get_split_key(self) -> object:
        items = self.tables[ITEMS]
        return self.settings["fit"], items.ids.to_pylist(), items.clusters.to_pylist()


def get_split_fit(context: Context, run: str | None, split: str) -> Arrays:
    """Return the directions of `split`, from the earlier `run` or else from this one."""
    fitted = (context.run(run) if run else context).fitted("states")
    named = ((key.rpartition("/"), array) for key, array in fitted.items())
    return {name: array for (prefix, _, name), array in named if prefix == split}


def _compute_norm_error(key: EditKey, vectors: Vectors) -> float:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1)
    return float(np.abs(lengths - (key.arm != ZERO)).max())
