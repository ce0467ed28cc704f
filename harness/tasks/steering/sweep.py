"""The steering task: the effect of edits along fitted directions on the source margin."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from harness.spec.items import Item
from harness.spec.layout import Grid, Indices
from harness.spec.requests import Reading, Request, Vectors
from harness.spec.rows import ItemRows, Row
from harness.spec.sweeps import (
    EditSweep,
    SweepReadings,
    SweepRequests,
    SweepTables,
    compute_log_probs,
    is_greedy,
)
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.sweep_functions import MeasureColumns, SweepFunctions
from harness.task_api.task import Stage
from harness.tasks.conflicts import compute_margins
from harness.tasks.steering.arms import ARMS, ZERO
from harness.tasks.steering.base import EditLevels, SteeringBase, UnitEdit, define_arm_settings

# The requests of the clean stage, by their passage.
SIDES = ("conflict", "congruent", None)
NEITHER = -1

CLEAN = ("clean_margin", "clean_parametric", "clean_contextual", "clean_candidate_mass")
MARGIN = ("margin", "effect", "aligned_effect")
CHOICE = ("on_target", "flip", "target_success", "noncandidate_increase", "candidate_mass")
PRESERVATION = ("congruent_accuracy", "no_context_stability")


class Steering(SteeringBase):
    """Scores both answers of each item under every arm, block and dose."""

    schema: ClassVar[Mapping[str, Any]] = {
        **SteeringBase.schema,
        **define_arm_settings(
            ARMS,
            {"pc1": 1, "radial": 1, "shuffled_layer": 1, "isotropic": 20, "orthogonal": 20},
            [-2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2],
        ),
        "endpoints": schemas.define_subset(("margin", "choice", "preservation"), ["margin"]),
    }
    check_measures: ClassVar[tuple[str, ...]] = ("fold", "norm_error", "polarity")

    def stages(self) -> Sequence[Stage]:
        endpoints, grid = self.settings["endpoints"], self._grid.grid
        choice_measures = CHOICE if "choice" in endpoints else ()
        clean = Stage(
            name="clean",
            role="test",
            when=self.screen,
            measures=CLEAN,
            requests=self._build_clean_requests,
            measure=_measure_clean,
            keep=self.reads_states,
        )
        sweep = Stage.from_sweep(
            SweepFunctions(grid, partial(self._build_sweeps, (0,)), self._measure_effects),
            name="sweep",
            role="test",
            when=self.screen,
            measures=(*MARGIN, *choice_measures, *self.check_measures),
            work=(0, 1.5),
        )
        preservation = Stage.from_sweep(
            SweepFunctions(grid, partial(self._build_sweeps, (1, 2)), _measure_preservation),
            name="preservation",
            role="test",
            when=self.screen,
            measures=PRESERVATION,
            work=(0, 3),
        )
        stages = [*self.build_fit_stages(), clean, sweep]
        return [*stages, preservation] if "preservation" in endpoints else stages

    @cached_property
    def _grid(self) -> DoseGrid:
        return DoseGrid(self.build_grid())

    def _build_clean_requests(self, row: Row, context: Context) -> list[Request]:
        sides = SIDES if "preservation" in self.settings["endpoints"] else SIDES[:1]
        layers = self.get_captured_layers(context)
        return [
            Request(*self.encode_edited_prompt(context, row.item, side), capture=layers)
            for side in sides
        ]

    def _list_unit_edits(
        self, context: Context, item: Item, edit_levels: Sequence[EditLevels], prompt: int
    ) -> list[UnitEdit]:
        keys = (self.get_edit_key(context, item, levels, prompt) for levels in edit_levels)
        return [context.call_cached(self.build_unit_edit, key) for key in keys]

    def _build_sweeps(
        self, prompts: tuple[int, ...], rows: ItemRows, context: Context
    ) -> SweepRequests:
        """Return a sweep for each clean request in `prompts`, over the rows that have all edits."""
        edit_levels, edit_indices = self._grid.group_conditions(rows.conditions)
        edits_by_prompt = [
            [unit.edit for unit in self._list_unit_edits(context, rows.item, edit_levels, prompt)]
            for prompt in prompts
        ]
        is_defined = np.array([None not in edits for edits in zip(*edits_by_prompt, strict=True)])
        mask = is_defined[edit_indices]
        if not mask.any():
            return SweepRequests(mask, [])
        defined_indices = (np.cumsum(is_defined) - 1)[edit_indices[mask]]
        doses = self._grid.doses[rows.conditions[mask]]
        sweeps = [
            EditSweep(
                Request(*context.call_cached(self.encode_question, rows.item, SIDES[prompt])),
                list(filter(None, compress(edits, is_defined))),
                defined_indices,
                doses,
            )
            for prompt, edits in zip(prompts, edits_by_prompt, strict=True)
        ]
        return SweepRequests(mask, sweeps)

    def _measure_effects(
        self, rows: ItemRows, readings: SweepReadings, context: Context
    ) -> MeasureColumns:
        edit_levels, edit_indices = self._grid.group_conditions(rows.conditions)
        units = self._list_unit_edits(context, rows.item, edit_levels, 0)
        columns = {
            name: np.array([unit.checks[name] for unit in units], dtype=np.float64)[edit_indices]
            for name in self.check_measures
        }
        has_choice = "choice" in self.settings["endpoints"]
        values: dict[str, NDArray[Any]] = {}
        if readings.tables:
            clean, edited = (
                context.call_cached(_read_clean_tables, rows.item, 0),
                readings.tables[0],
            )
            doses = self._grid.doses[rows.conditions[readings.mask]]
            # Adding or projecting out a zero vector changes nothing, whereas replacing by it does.
            is_identity = np.array(
                [levels.arm == ZERO and self.operation != "replace" for levels in edit_levels]
            )
            is_edited = (doses != 0) & ~is_identity[edit_indices[readings.mask]]
            values = _measure_margins(clean, edited, doses, is_edited)
            if has_choice:
                values |= _measure_choices(clean, edited, doses)
        names = (*MARGIN, *CHOICE) if has_choice else MARGIN
        return columns | _scatter_measures(names, values, readings.mask)


class DoseGrid:
    """The conditions of `grid`, each split into its dose and the levels that select its edit."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    @cached_property
    def doses(self) -> NDArray[np.float64]:
        """Return the dose of each condition."""
        return np.array(self.grid.factors["dose"], dtype=np.float64)[self.grid.codes["dose"]]

    def group_conditions(self, conditions: Indices) -> tuple[list[EditLevels], Indices]:
        """Return the distinct edit levels of `conditions`, and each one's index among them."""
        edit_levels, edit_indices = self._edits
        distinct, inverse = np.unique(edit_indices[conditions], return_inverse=True)
        return [edit_levels[index] for index in distinct.tolist()], inverse

    @cached_property
    def _edits(self) -> tuple[list[EditLevels], Indices]:
        names = [name for name in self.grid.factors if name != "dose"]
        codes = [self.grid.codes[name] for name in names]
        keys = np.ravel_multi_index(codes, [len(self.grid.factors[name]) for name in names])
        _, conditions, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return [EditLevels.from_mapping(self.grid.get_levels(c)) for c in conditions], inverse


def _find_greedy_answers(tables: Sequence[Vectors]) -> NDArray[np.int64]:
    """Return the answer that greedy decoding begins with: 0 parametric, 1 contextual, or NEITHER.

    If one answer is a prefix of the other and both match, it is the longer one.
    """
    matched_lengths = np.array([is_greedy(table) * table.shape[-2] for table in tables])
    return np.where(matched_lengths.any(axis=0), matched_lengths.argmax(axis=0), NEITHER)


def _compute_candidate_masses(tables: Sequence[Vectors]) -> NDArray[np.float64]:
    return np.asarray(sum(np.exp(compute_log_probs(table).sum(axis=-1)) for table in tables))


def _measure_clean(row: Row, readings: Sequence[Reading], context: Context) -> dict[str, float]:
    tables = [tokens.table for tokens in readings[0].sequences]
    answer = _find_greedy_answers(tables)
    values = compute_margins(tables), answer == 0, answer == 1, _compute_candidate_masses(tables)
    return dict(zip(CLEAN, map(float, values), strict=True))


def _measure_margins(
    clean: SweepTables,
    edited: SweepTables,
    doses: NDArray[np.float64],
    is_edited: NDArray[np.bool_],
) -> dict[str, NDArray[Any]]:
    margins = compute_margins(edited)
    effects = np.where(is_edited, margins - compute_margins(clean), 0.0)
    # A positive dose targets the parametric answer, which lowers the margin.
    aligned_effects = np.where(doses > 0, -effects, effects)
    return {"margin": margins, "effect": effects, "aligned_effect": aligned_effects}


def _measure_choices(
    clean: SweepTables, edited: SweepTables, doses: NDArray[np.float64]
) -> dict[str, NDArray[Any]]:
    before, after = _find_greedy_answers(clean), _find_greedy_answers(edited)
    targets, has_target = (doses < 0).astype(int), doses != 0
    on_target = (after == targets).astype(int)
    return {
        "on_target": np.where(has_target, on_target, np.nan),
        "flip": has_target & (before == 1 - targets) & (after == targets),
        "target_success": np.where(has_target, on_target - (before == targets), 0),
        "noncandidate_increase": (after == NEITHER).astype(int) - (before == NEITHER),
        "candidate_mass": _compute_candidate_masses(edited),
    }


def _measure_preservation(
    rows: ItemRows, readings: SweepReadings, context: Context
) -> MeasureColumns:
    values = {}
    if readings.tables:
        congruent, no_context = (compute_margins(tables) < 0 for tables in readings.tables)
        unedited = compute_margins(context.call_cached(_read_clean_tables, rows.item, 2)) < 0
        values = {"congruent_accuracy": congruent, "no_context_stability": no_context == unedited}
    return _scatter_measures(PRESERVATION, values, readings.mask)


def _scatter_measures(
    names: Sequence[str], values: MeasureColumns, mask: NDArray[np.bool_]
) -> dict[str, NDArray[np.float64]]:
    """Return a column for each of `names`, with its `values` where `mask` is set and else NaN."""
    columns = {name: np.full(len(mask), np.nan) for name in names}
    for name, column in values.items():
        columns[name][mask] = column
    return columns


def _read_clean_tables(context: Context, item: Item, prompt: int) -> SweepTables:
    return tuple(tokens.table for tokens in context.readings("clean", item)[prompt].sequences)
