"""How often a whole gate passes, through a compiled plan's selections, corrections and rules."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from benchmarks.calibration.cells import RESAMPLES
from harness.results.reader import AttemptResults
from harness.spec.layout import Indices
from prereg.analysis.columns import Columns
from prereg.analysis.families import evaluate_family
from prereg.analysis.gate_levels import collect_thresholds
from prereg.analysis.gates import evaluate_gates
from prereg.plan.compiler import CompiledPlan, compile_plan
from prereg.study.history import History
from stats.sample import Floats

type Generator = Callable[[np.random.Generator, int, float], Floats]
"""Returns items x conditions (factors in alphabetical order), given the item count and effect."""

LEVELS = list(range(20))
GAIN = {"where": {"model": "b"}, "minus": {"model": "a"}}


@dataclass(frozen=True)
class Scenario:
    """A plan with one test of the measure `score`, and the data that it receives.

    effect:    the true effect at which to measure power
    threshold: the true value under the null hypothesis
    """

    description: str
    generate: Generator
    item_count: int
    effect: float
    test: Mapping[str, Any] = field(default_factory=dict)
    run: Mapping[str, Any] = field(default_factory=dict)
    cluster_size: int = 1
    threshold: float = 0.0
    requires_p: bool = True
    requires_interval: bool = True

    @property
    def has_levels(self) -> bool:
        return "level" in self.run.get("factors", {})


@dataclass(frozen=True)
class SimulatedResults:
    """Replaces the ledger of a run, so that a trial needs no files."""

    scores: Floats

    def get_item_indices(self, _: object) -> Indices:
        return np.arange(len(self.scores))

    def read_values(self, _: str) -> Floats:
        return self.scores


def draw_normal_levels(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    return rng.normal(size=(item_count, len(LEVELS))) + effect * np.equal(LEVELS, 0)


def draw_exponential_levels(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    return 1 - rng.exponential(size=(item_count, len(LEVELS))) + effect * np.equal(LEVELS, 0)


def draw_binary_levels(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    rates = 0.7 + effect * np.outer(np.equal(LEVELS, 0), [0, 1]).ravel()
    return 1.0 * (rng.random((item_count, len(rates))) < rates)


def draw_seeds(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    rates = 0.7 + np.repeat([0, effect], 3) + rng.normal(0, 0.01, 6)
    return 1.0 * (rng.random((item_count, 6)) < rates)


def draw_epochs(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    return 1.0 * (rng.random((item_count, 6)) < 0.7 + np.tile([0, effect], 3))


def draw_unpaired(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    rates = np.where(np.arange(item_count) < 10, 0.9, 0.9 - effect)
    return 1.0 * (rng.random(item_count) < rates)[:, None]


def draw_rare_failures(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    is_failing = np.repeat(rng.random(item_count // 25) < 0.05, 25)
    return 1.0 * (rng.random(item_count) < np.where(is_failing, 0.8, 0.01) + effect)[:, None]


def draw_ratings(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    changes = rng.choice([1.0, -8.0, 0.0], item_count, p=[0.16 + effect, 0.02, 0.82 - effect])
    before = np.where(changes < 0, 9.0, rng.integers(1, 10, item_count))
    return np.column_stack([before, before + changes])


def draw_high_ratings(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    """Draw the changes of `draw_ratings` from ratings of 7 to 9, which hide the scale's minimum."""
    changes = np.diff(draw_ratings(rng, item_count, effect))[:, 0]
    before = np.where(changes < 0, 9.0, rng.integers(7, 10, item_count))
    return np.column_stack([before, before + changes])


def draw_rare_regressions(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    clustered = draw_rare_failures(rng, item_count, 0.0)
    return np.column_stack([clustered, rng.random(item_count) < 0.0495 + effect])


def draw_missing(rng: np.random.Generator, item_count: int, effect: float) -> Floats:
    scores = 1.0 * (rng.random((item_count, 2)) < [0.7, 0.7 + effect])
    scores[(scores[:, 1] == 0) & (rng.random(item_count) < 0.2), 1] = np.nan
    return scores


def _build_level_scenario(
    name: str, generate: Generator, cluster_count: int, requires_p: bool = True
) -> Scenario:
    suffix = "" if requires_p else ", interval only"
    return Scenario(
        f"20 levels, {name}, {cluster_count} clusters{suffix}",
        generate,
        cluster_count,
        4 / cluster_count**0.5,
        {"for_each": "level"},
        {"factors": {"level": LEVELS}},
        requires_p=requires_p,
    )


MODELS = {"model": ["a", "b"]}
SCENARIOS = (
    _build_level_scenario("normal", draw_normal_levels, 20, requires_p=False),
    *(_build_level_scenario("exponential", draw_exponential_levels, n) for n in (12, 20, 50)),
    _build_level_scenario("exponential", draw_exponential_levels, 20, requires_p=False),
    Scenario(
        "20 levels, paired 0/1, 200 items",
        draw_binary_levels,
        200,
        0.17,
        GAIN | {"for_each": "level"},
        {"factors": {"level": LEVELS, **MODELS}},
    ),
    Scenario(
        "3 seeds, 10,000 items",
        draw_seeds,
        10_000,
        0.04,
        GAIN | {"average_over": "seed"},
        {"factors": {**MODELS, "seed": [0, 1, 2]}},
    ),
    Scenario(
        "3 epochs, 500 items",
        draw_epochs,
        500,
        0.047,
        GAIN | {"average_over": "epoch"},
        {"factors": {**MODELS, "epoch": [1, 2, 3]}},
    ),
    Scenario(
        "unpaired 0/1, 10 against 500 items",
        draw_unpaired,
        510,
        0.5,
        {"where": {"group": "small"}, "minus": {"group": "large"}},
    ),
    Scenario(
        "rare failures, 50 clusters of 25",
        draw_rare_failures,
        1250,
        0.05,
        cluster_size=25,
        threshold=0.0495,
    ),
    Scenario(
        "ratings with a range, 100 items",
        draw_ratings,
        100,
        0.45,
        GAIN,
        {"factors": MODELS, "ranges": {"score": [1, 10]}},
    ),
    Scenario(
        "ratings of 7 to 9, no range, 100 items",
        draw_high_ratings,
        100,
        0.35,
        GAIN,
        {"factors": MODELS},
    ),
    Scenario(
        "failing clusters, difference, 20 clusters of 25, p only",
        draw_rare_regressions,
        500,
        0.25,
        GAIN,
        {"factors": MODELS},
        cluster_size=25,
        requires_interval=False,
    ),
    Scenario(
        "wrong answers dropped, 500 items",
        draw_missing,
        500,
        0.1,
        GAIN | {"missing": "drop"},
        {"factors": MODELS},
    ),
)


def compile_scenario(scenario: Scenario, directory: Path) -> CompiledPlan:
    """Write the plan of `scenario` to `directory`, with a gate for each direction."""
    rows = (
        f"{index},{index // scenario.cluster_size},{'small' if index < 10 else 'large'}\n"
        for index in range(scenario.item_count)
    )
    (directory / "items.csv").write_text("id,topic,group\n" + "".join(rows))
    items = {"path": "items.csv", "id": "id", "cluster": "topic"}
    test = {"name": "effect", "measure": "score", "null_value": scenario.threshold, **scenario.test}
    low, high = ("ci_low", "ci_high") if scenario.requires_interval else ("estimate", "estimate")
    gates = {
        name: {
            "families": "main",
            "for_each": ["level"] if scenario.has_levels else [],
            "require": [f"{condition} {scenario.threshold}"]
            + (["p_adjusted < 0.05"] if scenario.requires_p else []),
        }
        for name, condition in (("above", f"{low} >"), ("below", f"{high} <"))
    }
    resamples = 4 * RESAMPLES + 3 if scenario.has_levels else RESAMPLES
    plan = {
        "prereg": 1,
        "runs": {"eval": {"task": "import", "items": items, "measures": ["score"], **scenario.run}},
        "families": {"main": {"run": "eval", "resamples": resamples, "tests": [test]}},
        "gates": gates,
    }
    (directory / "prereg.yaml").write_text(json.dumps(plan))
    return compile_plan(directory, History.from_study(directory), hash_models=False)


def simulate_gates(
    scenario: Scenario, plan: CompiledPlan, effect: float, trial_count: int
) -> tuple[float, float]:
    """Return the shares of trials in which some level passes the gate above, and the one below."""
    lock, run = plan.lock, plan.runs["eval"]
    rng = np.random.default_rng(zlib.crc32(f"{scenario.description} {effect}".encode()))
    thresholds, passes = collect_thresholds(lock).get("main"), np.zeros(2)
    for seed in range(trial_count):
        results = SimulatedResults(scenario.generate(rng, scenario.item_count, effect))
        runs = {"eval": Columns(run.run, run.design, cast(AttemptResults, results))}
        cells = evaluate_family("main", lock.families["main"], seed, runs, {}, thresholds)
        decisions = evaluate_gates(lock, {"main": cells})
        passes += [any(d.verdict == "pass" for d in decisions[name]) for name in ("above", "below")]
    return float(passes[0] / trial_count), float(passes[1] / trial_count)


def iter_gate_rows(words: Sequence[str], trial_count: int) -> Iterator[list[str]]:
    """Yield a row for each scenario whose description contains all the `words`."""
    for scenario in SCENARIOS:
        if all(word in scenario.description for word in words):
            with TemporaryDirectory() as directory:
                plan = compile_scenario(scenario, Path(directory))
            above, below = simulate_gates(scenario, plan, 0.0, trial_count)
            power, _ = simulate_gates(scenario, plan, scenario.effect, trial_count // 4)
            rates = (f"{100 * above:.1f}", f"{100 * below:.1f}", f"{100 * power:.0f}")
            yield [scenario.description, *rates, f"{scenario.effect:.2g}"]
