"""`power`: estimate how often the plan's own gates would pass."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from harness.errors import InputError
from harness.spec.layout import Level
from prereg.analysis.columns import Columns
from prereg.analysis.conditions import is_descriptive
from prereg.analysis.frames import Tabular
from prereg.analysis.scenario_builder import ScenarioBuilder, StatedFigures, ValueKind
from prereg.analysis.scenarios import PilotScenario, Scenario, StatedScenario
from prereg.analysis.simulation import Assumptions, Simulation
from prereg.api.progress import show_progress_bars
from prereg.plan.compiler import CompiledPlan, compile_plan
from prereg.study.history import History, StrPath
from stats.power import find_power_threshold

DEFAULT_ICC = 0.1
MAX_CLUSTERS = 5000
# The probabilities of the endpoints of the interval for a power that rests on a pilot.
INTERVAL_PROBABILITIES = (0.025, 0.975)


@dataclass(frozen=True)
class GatePower:
    """The power of the gate `name` at the levels `at`.

    effect:                the distance of the gate's weakest cell from its null value
    power_error:           the Monte Carlo standard error of `power`
    smallest_effect:       the effect that has 80% power, or None if none was found
    clusters_needed:       the number of clusters that has 80% power, or None if none was found
    values:                the data that were simulated: `normal`, `binary`, `mixed` or `pilot`
    power_low, power_high: a 95% interval for a power that rests on a pilot, or else None
    """

    name: str
    at: dict[str, Level]
    effect: float
    power: float
    power_error: float
    smallest_effect: float | None
    clusters: int
    clusters_needed: int | None
    values: str
    descriptive: bool
    power_low: float | None
    power_high: float | None


@dataclass(frozen=True)
class Power(Tabular):
    """The data are drawn from `pilot_clusters`, or else have the stated `spread` and `icc`."""

    simulations: int
    pilot_clusters: int | None
    spread: float | None
    icc: float | None
    gates: list[GatePower]

    tables: ClassVar = {
        "gates": "name effect power power_low power_high smallest_effect clusters clusters_needed"
    }


def power(
    study: StrPath = ".",
    *,
    effect: float | None = None,
    spread: float | None = None,
    icc: float | None = None,
    values: ValueKind | None = None,
    simulations: int = 1000,
) -> Power:
    """Simulate the gates of `study` with their corrections, from a pilot or from stated figures.

    Args:
        study: the directory of the plan.
        effect: the true distance of every cell from its null value. By default, the pilot's.
        spread: the standard deviation of an item's value, or of its paired difference.
        icc: the share of that variance that lies between clusters.
        values: "normal" or "binary". By default, it is inferred from each test.
        simulations: the number of studies to simulate.

    Raises:
        InputError: an argument is out of range, the plan has no gate, or there are neither pilot
            rows nor stated figures.
    """
    if not 20 <= simulations <= 100_000:
        raise InputError(f"--simulations must be from 20 to 100,000, got {simulations}.")
    if effect is not None and not math.isfinite(effect):
        raise InputError(f"--effect must be a finite number, got {effect}.")
    stated = _parse_stated_figures(spread, icc, values)
    history = History.from_study(Path(study))
    plan = compile_plan(Path(study), history, hash_models=False)
    if not plan.lock.gates:
        raise InputError("The plan has no gate, so it has no power. Add one under `gates`.")
    scenarios = _build_scenarios(history, plan, None if effect is None else abs(effect), stated)
    simulation = Simulation(plan.lock, scenarios, plan.summaries, simulations, effect is None)
    distinct = list(dict.fromkeys(scenario for family in scenarios.values() for scenario in family))
    levels = [
        (name, index, level)
        for name in plan.order.gates
        for index, level in enumerate(simulation.members[name])
    ]
    gates: list[GatePower] = []
    with show_progress_bars() as show_progress:
        for done, scenario in enumerate(distinct):
            show_progress("simulating cells", done, len(distinct))
            simulation.simulate_scenario(scenario)
        show_progress("simulating cells", len(distinct), len(distinct))
        for name, index, level in levels:
            show_progress("searching for 80% power", len(gates), len(levels))
            gates.append(_estimate_gate_power(simulation, name, index, level))
        show_progress("searching for 80% power", len(gates), len(levels))
    if stated:
        return Power(simulations, None, stated.spread, stated.icc, gates)
    pilot_clusters = min(len(s.pool) for s in distinct if isinstance(s, PilotScenario))
    return Power(simulations, pilot_clusters, None, None, gates)


def _parse_stated_figures(
    spread: float | None, icc: float | None, values: ValueKind | None
) -> StatedFigures | None:
    if spread is None and icc is None and values is None:
        return None
    if spread is None or not 0 < spread < math.inf:
        raise InputError(f"Without pilot rows, --spread must be above 0, got {spread}.")
    if icc is not None and not 0 <= icc <= 1:
        raise InputError(f"--icc must be a share from 0 to 1, got {icc}.")
    if values not in (None, "normal", "binary"):
        raise InputError(f'--values must be "normal" or "binary", got "{values}".')
    return StatedFigures(spread, DEFAULT_ICC if icc is None else icc, values)


def _build_scenarios(
    history: History, plan: CompiledPlan, effect: float | None, stated: StatedFigures | None
) -> dict[str, list[Scenario]]:
    planned = {name: Columns(run.run, run.design) for name, run in plan.runs.items()}
    pilots = {}
    for attempt in history.record.attempts:
        if history.is_pilot(attempt) and attempt.state == "sealed":
            results = history.get_results(attempt)
            run = history.get_run(attempt)
            if attempt.run in plan.runs:
                # The rows are the pilot's, but the analysis is that of the current plan.
                run = replace(run, **plan.runs[attempt.run].run.analysis_keys)
            pilots[attempt.run] = Columns(run, results.design, results)
    builder = ScenarioBuilder(plan.lock, planned, pilots, effect, stated)
    gated = {family for gate in plan.lock.gates.values() for family in gate.families}
    return {
        name: [builder.build_scenario(name, index) for index in range(len(family.cells))]
        for name, family in plan.lock.families.items()
        if name in gated
    }


def _estimate_gate_power(
    simulation: Simulation, name: str, index: int, levels: tuple[Level, ...]
) -> GatePower:
    def compute_power(assumptions: Assumptions) -> float:
        return float(simulation.compute_power(name, assumptions)[index])

    gate = simulation.lock.gates[name]
    members = simulation.members[name][levels]
    scenarios = list(dict.fromkeys(simulation.scenarios[family][i] for family, i in members))
    effect = min((s.effect for s in scenarios if not s.is_equivalence), default=None)
    cluster_count = min(scenario.cluster_count for scenario in scenarios)
    error = max(simulation.simulate_scenario(scenario).standard_error for scenario in scenarios)

    smallest_effect = None
    if effect is not None and error:
        smallest_effect = find_power_threshold(
            lambda size: compute_power(Assumptions(effect=size)), 3 * error, error / 25, 400 * error
        )
    start = 1.0 if effect is None else math.inf
    if smallest_effect and effect and effect > 0:
        start = (smallest_effect / effect) ** 2
    cluster_scale, max_scale = None, max(MAX_CLUSTERS / cluster_count, 4)
    if start < 2 * max_scale:
        cluster_scale = find_power_threshold(
            lambda scale: compute_power(Assumptions(cluster_scale=scale)),
            start,
            2 / cluster_count,
            max_scale,
        )

    estimate = compute_power(Assumptions())
    kinds = {_get_value_kind(scenario) for scenario in scenarios}
    bounds = []
    if kinds == {"pilot"}:
        bounds = [
            estimate,
            *(compute_power(Assumptions(probability=p)) for p in INTERVAL_PROBABILITIES),
        ]
    return GatePower(
        name=name,
        at=dict(zip(gate.for_each, levels, strict=True)),
        effect=effect or 0.0,
        power=estimate,
        power_error=math.sqrt(estimate * (1 - estimate) / simulation.trial_count),
        smallest_effect=smallest_effect,
        clusters=cluster_count,
        clusters_needed=math.ceil(cluster_scale * cluster_count) if cluster_scale else None,
        values=kinds.pop() if len(kinds) == 1 else "mixed",
        descriptive=is_descriptive(gate),
        power_low=min(bounds, default=None),
        power_high=max(bounds, default=None),
    )


def _get_value_kind(scenario: Scenario) -> str:
    if not isinstance(scenario, StatedScenario):
        return "pilot"
    return "binary" if scenario.is_binary else "normal"
