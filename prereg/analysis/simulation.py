"""Apply a plan's corrections and gates to simulated trials, as arrays.

This is the array form of the rule by which `gates.py` decides a pass.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
lazy from scipy.special import ndtr, ndtri

from harness.spec.rng import create_generator
from prereg.analysis.conditions import (
    INTERVAL_FIELDS,
    OPERATORS,
    Condition,
    list_unconfirmed_conditions,
    parse_conditions,
)
from prereg.analysis.families import CellResult, group_for_correction
from prereg.analysis.gate_levels import (
    Member,
    build_level_correction,
    get_tail_share,
    get_tested_value,
    group_gate_cells,
)
from prereg.analysis.gates import P_TOLERANCE
from prereg.analysis.scenarios import PilotScenario, Scenario
from prereg.analysis.trials import Trials, simulate_trials
from prereg.study.locks import Lock
from stats import power
from stats.corrections import CORRECTIONS
from stats.sample import Floats, Mask

# From this many clusters, critical values change so little that trials can be rescaled freely.
LARGE_CLUSTER_COUNT = 64
# Up to this many clusters, each count is simulated, because the minimum p depends on it.
SMALL_CLUSTER_COUNT = 12


@dataclass(frozen=True)
class Assumptions:
    """One point of a power curve.

    effect:        replaces the effect of every scenario
    cluster_scale: multiplies the number of clusters
    probability:   takes what a pilot estimated at this confidence bound. Small is pessimistic.
    """

    effect: float | None = None
    cluster_scale: float = 1.0
    probability: float | None = None


class Simulation:
    """Computes the power of the gates in `lock` from `trial_count` trials of each scenario.

    `scenarios` and `summaries` have an entry for each cell of each gated family. With
    `is_effect_estimated`, the effects are a pilot's own, and so are uncertain.
    """

    def __init__(
        self,
        lock: Lock,
        scenarios: Mapping[str, Sequence[Scenario]],
        summaries: Mapping[str, Sequence[CellResult]],
        trial_count: int,
        is_effect_estimated: bool,
    ) -> None:
        self.lock, self.scenarios, self.summaries = lock, scenarios, summaries
        self.trial_count, self.is_effect_estimated = trial_count, is_effect_estimated
        self.members = {name: group_gate_cells(gate, lock) for name, gate in lock.gates.items()}
        self.compute_power = cache(self._compute_power)
        self._simulate_trials, self._get_order = cache(simulate_trials), cache(self._draw_order)
        self._get_trials = lru_cache(maxsize=4096)(self._project_trials)
        self._get_adjusted_p = lru_cache(maxsize=16)(self._adjust_family)

    def simulate_scenario(self, scenario: Scenario) -> Trials:
        """Return the trials of `scenario` in the planned design, simulating them only once."""
        return self._simulate_trials(scenario, scenario.cluster_count, self.trial_count)

    def _compute_power(self, gate_name: str, assumptions: Assumptions) -> Floats:
        """Return the power of each level of the gate."""
        return np.asarray(self._find_passes(gate_name, assumptions).mean(axis=1))

    def _find_passes(self, name: str, assumptions: Assumptions) -> Mask:
        """Return a levels x trials mask of the passes of the gate `name`."""
        gate, members = self.lock.gates[name], self.members[name]
        correction = build_level_correction(gate, self.lock, members)
        corrected_levels = {index for group in correction.groups for index in group}
        passes = np.ones((len(members), self.trial_count), dtype=np.bool_)
        ratios = np.zeros(passes.shape)
        for level, level_members in enumerate(members.values()):
            for member in level_members:
                for condition in parse_conditions(gate.require):
                    values = self._read_field(member, condition.field, assumptions)
                    passes[level] &= OPERATORS[condition.operator](values, condition.threshold)
                    if level in corrected_levels and condition.is_inferential:
                        ratio = self._compute_ratio(member, condition, assumptions)
                        ratios[level] = np.fmax(ratios[level], ratio)
                cell = self.lock.families[member[0]].cells[member[1]]
                for condition in list_unconfirmed_conditions(gate, cell):
                    ratio = self._compute_ratio(member, condition, assumptions)
                    passes[level] &= ratio <= P_TOLERANCE
        passes &= correction.adjust_ratios(np.where(passes, ratios, np.inf)) <= P_TOLERANCE
        for prerequisite in gate.needs:
            passes &= self._find_prerequisite_passes(name, prerequisite, assumptions)
        return passes

    def _find_prerequisite_passes(self, name: str, other: str, assumptions: Assumptions) -> Mask:
        names, other_names = (self.lock.gates[gate].for_each for gate in (name, other))
        shared = [key for key in names if key in other_names]
        groups = defaultdict(list)
        for index, levels in enumerate(self.members[other]):
            groups[tuple(levels[other_names.index(key)] for key in shared)].append(index)
        passes = self._find_passes(other, assumptions)
        by_levels = {key: passes[indices].all(axis=0) for key, indices in groups.items()}
        keys = (tuple(levels[names.index(key)] for key in shared) for levels in self.members[name])
        return np.array([by_levels.get(key, np.zeros(self.trial_count, np.bool_)) for key in keys])

    def _compute_ratio(
        self, member: Member, condition: Condition, assumptions: Assumptions
    ) -> Floats:
        """Return the p-value of `condition` over its alpha, for the correction over levels."""
        family, index = self.lock.families[member[0]], member[1]
        cell, trials = (
            family.cells[index],
            self._get_trials(self._get_scenario(member), assumptions),
        )
        threshold_p = trials.threshold_p.get(get_tested_value(condition, cell), trials.p * np.nan)
        interval_p = threshold_p.take(self._get_order(member), mode="wrap")
        if condition.field in INTERVAL_FIELDS:
            return interval_p / family.alpha
        p = self._read_field(member, "p", assumptions)
        if not cell.equivalence_margin:
            p = np.fmax(p, get_tail_share(cell) * interval_p)
        return p / condition.threshold

    def _read_field(self, member: Member, field: str, assumptions: Assumptions) -> Floats:
        scenario, summary = self._get_scenario(member), self.summaries[member[0]][member[1]]
        if field == "p_adjusted":
            return np.asarray(self._get_adjusted_p(member[0], assumptions)[member[1]])
        if field in ("n", "clusters"):
            return np.array(getattr(summary, field) * assumptions.cluster_scale)
        if field == "concordant_seeds":
            # Seeds are not simulated: they check stability, and are not a source of power.
            return np.array(summary.seeds, dtype=float)
        if field == "standardised_effect":
            return self._read_field(member, "estimate", assumptions) / scenario.spread
        if field == "share_improved":
            estimate = self._read_field(member, "estimate", assumptions)
            shift = (estimate - scenario.get_truth(scenario.effect)) / scenario.spread
            return np.asarray(ndtr(ndtri(np.clip(scenario.get_share_improved(), 0, 1)) + shift))
        values: Floats = getattr(self._get_trials(scenario, assumptions), field)
        return values.take(self._get_order(member), mode="wrap")

    def _adjust_family(self, name: str, assumptions: Assumptions) -> Floats:
        family = self.lock.families[name]
        members = ((name, index) for index in range(len(family.cells)))
        p = np.array([self._read_field(member, "p", assumptions) for member in members])
        adjusted = np.nan_to_num(p, nan=1.0)
        for indices in group_for_correction(family):
            if len(indices) > 1:
                correct = CORRECTIONS[family.correction]
                adjusted[indices] = np.apply_along_axis(correct, 0, adjusted[indices])
        return np.where(np.isnan(p), np.nan, adjusted)

    def _get_scenario(self, member: Member) -> Scenario:
        return self.scenarios[member[0]][member[1]]

    def _draw_order(self, member: Member) -> np.ndarray:
        """Return the order of a cell's trials. Cells that share stated trials are independent."""
        if isinstance(self._get_scenario(member), PilotScenario):
            return np.arange(self.trial_count)
        return create_generator(self.lock.seed, "power", *member).permutation(self.trial_count)

    def _project_trials(self, scenario: Scenario, assumptions: Assumptions) -> Trials:
        planned_count = scenario.cluster_count
        cluster_count = max(round(planned_count * assumptions.cluster_scale), 2)
        simulated_count = _select_simulated_count(scenario, cluster_count)
        if simulated_count == planned_count:
            trials = self.simulate_scenario(scenario)
        else:
            trial_count = max(self.trial_count // 4, 20)
            trials = self._simulate_trials(scenario, simulated_count, trial_count)
        error_scale = math.sqrt(simulated_count / cluster_count)
        is_replaced = assumptions.effect is not None and not scenario.is_equivalence
        effect = (assumptions.effect or 0.0) if is_replaced else scenario.effect
        if assumptions.probability and isinstance(scenario, PilotScenario):
            freedom, probability = scenario.estimate_variance_freedom(), assumptions.probability
            pilot_error = trials.standard_error * math.sqrt(simulated_count / len(scenario.pool))
            if self.is_effect_estimated and pilot_error and not scenario.is_equivalence:
                t = effect / pilot_error
                effect = pilot_error * power.compute_noncentrality_quantile(t, freedom, probability)
            else:
                error_scale *= power.compute_spread_ratio(freedom, probability)
        return trials.project(scenario.get_truth(effect), error_scale)


def _select_simulated_count(scenario: Scenario, cluster_count: int) -> int:
    """Return the number of clusters whose trials are rescaled to `cluster_count`."""
    planned_count = scenario.cluster_count
    smaller, larger = sorted((planned_count, cluster_count))
    if cluster_count <= SMALL_CLUSTER_COUNT:
        return cluster_count
    # With crossed clusters, the second margin's error does not shrink with the first.
    is_crossed = len(scenario.planned.clusters) > 1
    is_large = smaller >= LARGE_CLUSTER_COUNT and not is_crossed
    if is_large or (smaller > SMALL_CLUSTER_COUNT and larger <= 1.4 * smaller):
        return planned_count
    nearest: int = 2 ** round(math.log2(cluster_count))
    return nearest if is_crossed else min(nearest, 2 * LARGE_CLUSTER_COUNT)
