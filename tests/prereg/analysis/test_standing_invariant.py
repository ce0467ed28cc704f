"""Random histories, checked in both directions against an oracle of the standing invariant.

The oracle knows which benchmark each file was rendered from, so it needs no text matching, and it
shares no code with prereg. The machine calls only the public functions.
"""

import json
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from ruamel.yaml import YAML

import prereg

ITEM_COUNT = 20
TEXT_EDITS = {
    "none": str,
    "case": str.upper,
    "apostrophe": lambda text: text.replace("'", "\u2019").removesuffix("?"),
    "prefix": "Q: {}".format,
    "full_width": lambda text: text.replace("a", "\uff41"),
}


class Run(NamedTuple):
    """The items of `benchmark`, as one of many files that could list them."""

    benchmark: int
    text_edit: str = "none"
    id_prefix: str = ""
    repeat_count: int = 1
    has_extra_measure: bool = False

    def build_items(self):
        rng, items = random.Random(self.benchmark), []
        for index in range(ITEM_COUNT):
            words = " ".join("".join(rng.choices("abcdeklmno", k=6)) for _ in range(4))
            question = TEXT_EDITS[self.text_edit](f"What's the {words}?")
            answer = "Paris" if index == 7 else "".join(rng.choices("pqrstuvw", k=8))
            items += [{"question": question, "answer": answer, "index": index}] * self.repeat_count
        items = items[::-1] if self.id_prefix else items
        ids = [f"{self.id_prefix}{row}" for row in range(len(items))]
        urls = [f"https://example.org/{self.benchmark}/{item_id}" for item_id in ids]
        return pd.DataFrame(items).assign(id=ids, url=urls)

    def build_results(self, values):
        items = self.build_items()
        return pd.DataFrame(
            {"id": items.id, "score": [values[i] for i in items["index"]], "time": 1}
        )


class Plan(NamedTuple):
    """`gates` maps a name to (run names, threshold). `seen` has benchmarks with seen results."""

    runs: dict
    gates: dict
    seen: frozenset = frozenset()

    def get_gate_version(self, name):
        if name not in self.gates:
            return None
        run_names, threshold = self.gates[name]
        return name, threshold, tuple((run, self.runs[run]) for run in run_names)


class Attempt(NamedTuple):
    """`run` is (name, Run), and `plan` was in force. `is_old` results existed before the study.

    `was_listed` says that a lock had listed them in `seen_results` before this import.
    """

    run: tuple
    plan: Plan
    mean: float
    is_old: bool
    was_listed: bool


def generate_values(mean, name):
    rng = random.Random(name)
    return [mean + rng.uniform(-0.1, 0.1) for _ in range(ITEM_COUNT)]


def list_benchmarks(version):
    return {run.benchmark for _, run in version[2]}


def get_expected_outcome(version, plans, attempts):
    """Return the confirmatory verdict of `version`, "pass" or "fail", or why it has none."""
    name, threshold, runs = version
    attempts_per_run = [[attempt for attempt in attempts if attempt.run == run] for run in runs]
    if not all(attempts_per_run):
        return "not run"
    last_index = max(attempts.index(run_attempts[0]) for run_attempts in attempts_per_run)
    related = [
        index
        for index, attempt in enumerate(attempts)
        if attempt.run[1].benchmark in list_benchmarks(version)
    ]
    if any(attempts[index].was_listed for index in related if index <= last_index):
        return "seen results"
    first_plan = attempts[related[0]].plan
    if first_plan.get_gate_version(name) != version:
        return "defined after results"
    for attempt in attempts:
        tested = attempt.plan.get_gate_version(name)
        if (
            tested
            and not attempt.was_listed
            and attempt.run[1].benchmark in list_benchmarks(tested)
        ):
            if tested != version:
                return "name tested before"
            break
    first_indices = {}
    for index, attempt in enumerate(attempts):
        first_indices.setdefault(attempt.run, index)
    for index in related:
        run = attempts[index].run
        was_planned = run in first_plan.runs.items() and first_indices[run] == index
        open_runs = [gate_run for gate_run in runs if first_indices[gate_run] > index]
        is_same_name = any(gate_run[0] == run[0] for gate_run in open_runs)
        if run not in runs and open_runs and (is_same_name or not was_planned):
            return "second chance"
    if not all(run_attempts[0].mean > threshold for run_attempts in attempts_per_run):
        return "fail"
    seen = frozenset().union(*(plan.seen for plan in plans))
    if any(attempts[i].is_old and attempts[i].run[1].benchmark in seen for i in related):
        return "seen results"
    return "replaced" if any(len(run_attempts) > 1 for run_attempts in attempts_per_run) else "pass"


RUN_NAMES = st.sampled_from(["a", "b", "c"])
RUNS = st.builds(
    Run,
    st.integers(0, 2),
    st.sampled_from(list(TEXT_EDITS)),
    st.sampled_from(["", "n"]),
    st.integers(1, 2),
    st.booleans(),
)
GATES = st.tuples(st.sampled_from([("a", "b"), ("b",), ("c",)]), st.sampled_from([0.5, -0.5]))
MEANS = st.sampled_from([1, 1, 0])


class StudyMachine(RuleBasedStateMachine):
    """Amends, reverts, imports and replaces. `outcomes` counts what the oracle has decided."""

    outcomes: Counter

    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.plans, self.plans_by_digest, self.attempts, self.fingerprints = [], {}, [], {}
        self.is_checked = True

    def teardown(self):
        shutil.rmtree(self.directory)

    @initialize(
        third_run=RUNS,
        gate=GATES,
        is_seen=st.sampled_from([False, False, True]),
        first_run=RUN_NAMES,
    )
    def lock_plan(self, third_run, gate, is_seen, first_run):
        runs = {"a": Run(0), "b": Run(0), "c": third_run}
        self.commit_plan(Plan(runs, {"g": gate}, frozenset([0] if is_seen else [])))
        if first_run == "a":
            self.import_results(first_run, 1, is_old=False)

    @rule(name=RUN_NAMES, run=RUNS, gate=st.sampled_from([None, "g", "h"]), mean=MEANS)
    def amend_run_and_import(self, name, run, gate, mean):
        plan = self.plans[-1]
        gates = plan.gates | ({gate: ((name,), 0.5)} if gate else {})
        self.commit_plan(plan._replace(runs=plan.runs | {name: run}, gates=gates))
        self.import_results(name, mean, is_old=False)

    @rule(name=st.sampled_from(["g", "h"]), gate=GATES)
    def amend_gate(self, name, gate):
        self.commit_plan(self.plans[-1]._replace(gates=self.plans[-1].gates | {name: gate}))

    @rule(seen=st.frozensets(st.integers(0, 1), max_size=1))
    def amend_seen_results(self, seen):
        self.commit_plan(self.plans[-1]._replace(seen=seen))

    @precondition(lambda self: len(self.plans) > 1)
    @rule(index=st.sampled_from([0, -2]))
    def revert_amendment(self, index):
        self.commit_plan(self.plans[index])

    @rule(name=RUN_NAMES, mean=MEANS, is_reverted=st.booleans())
    def import_under_temporary_run(self, name, mean, is_reverted):
        plan = self.plans[-1]
        run = plan.runs[name]._replace(has_extra_measure=not plan.runs[name].has_extra_measure)
        self.commit_plan(plan._replace(runs=plan.runs | {name: run}))
        self.import_results(name, mean, is_old=False)
        if is_reverted:
            self.commit_plan(plan)
            self.import_results(name, 1, is_old=False)

    @rule(mean=MEANS, is_old=st.booleans())
    def import_remaining_runs(self, mean, is_old):
        for name, run in self.plans[-1].runs.items():
            if all(attempt.run != (name, run) for attempt in self.attempts):
                self.import_results(name, mean, is_old)

    @rule(name=RUN_NAMES, mean=MEANS, is_old=st.sampled_from([False, False, True]))
    def import_results(self, name, mean, is_old):
        plan = self.plans[-1]
        run, mean = plan.runs[name], 1 if is_old else mean
        values = generate_values(mean, f"old{run.benchmark}" if is_old else len(self.attempts))
        is_replacement = any(attempt.run == (name, run) for attempt in self.attempts)
        reason = "a scoring bug" if is_replacement else None
        prereg.import_results(self.directory, run.build_results(values), run=name, replace=reason)
        was_listed = is_old and any(run.benchmark in locked.seen for locked in self.plans)
        self.attempts.append(Attempt((name, run), plan, mean, is_old, was_listed))
        self.is_checked = False

    @invariant()
    def check_standing(self):
        if self.is_checked or not self.attempts:
            return
        self.is_checked = True
        confirmed = {
            self.plans_by_digest[gate.lock].get_gate_version(gate.name): gate.verdict
            for gate in prereg.verdict(self.directory).gates
            if gate.standing == "confirmatory" and gate.verdict != "not_run"
        }
        for version in {plan.get_gate_version(name) for plan in self.plans for name in plan.gates}:
            expected = get_expected_outcome(version, self.plans, self.attempts)
            self.outcomes[expected] += 1
            if expected in ("pass", "fail"):
                assert confirmed.get(version) == expected, "an honest history is exploratory"
            else:
                assert confirmed.get(version) != "pass", f"a wrong confirmatory pass: {expected}"

    def commit_plan(self, plan):
        if self.plans and plan == self.plans[-1]:
            return
        document = {"prereg": 1, "runs": {}, "families": {}, "gates": {}}
        document["seen_results"] = [
            f for index in plan.seen for f in self.draft_fingerprints(index)
        ]
        for name, run in plan.runs.items():
            path = "-".join(map(str, run)) + ".csv"
            run.build_items().drop(columns="index").to_csv(self.directory / path, index=False)
            measures = ["score", "time"] if run.has_extra_measure else ["score"]
            document["runs"][name] = {
                "task": "import",
                "items": {"path": path},
                "measures": measures,
            }
            test = {"name": "mean", "measure": "score", "test": "none", "interval": "none"}
            document["families"][name] = {"run": name, "tests": [test]}
        for name, (runs, threshold) in plan.gates.items():
            document["gates"][name] = {"families": runs, "require": [f"estimate > {threshold}"]}
        (self.directory / "prereg.yaml").write_text(json.dumps(document))
        if self.plans:
            result = prereg.amend(self.directory, reason="a revised design")
        else:
            result = prereg.lock(self.directory)
        self.plans.append(plan)
        self.plans_by_digest[result.lock] = plan
        self.is_checked = False

    def draft_fingerprints(self, benchmark):
        """Return the `seen_results` that `init --from` writes for the old results."""
        if benchmark not in self.fingerprints:
            path, draft = self.directory / "old.csv", self.directory / f"draft{benchmark}"
            results = Run(benchmark).build_results(generate_values(1, f"old{benchmark}"))
            results[["id", "score"]].to_csv(path, index=False)
            prereg.init(draft, from_file=path)
            self.fingerprints[benchmark] = YAML(typ="safe").load(draft / "prereg.yaml")[
                "seen_results"
            ]
        return self.fingerprints[benchmark]


def run_machine(example_count, random_seed):
    """Run `example_count` histories, and return how often the oracle decided each outcome."""
    machine = type("Machine", (StudyMachine,), {"outcomes": Counter()})
    options = settings(
        max_examples=example_count,
        stateful_step_count=6,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(random_seed)(machine), settings=options)
    return machine.outcomes


@pytest.mark.parametrize("example_count", [20, pytest.param(400, marks=pytest.mark.slow)])
def test_standing_equals_the_oracle_on_random_histories(example_count):
    outcomes = run_machine(example_count, random_seed=1)
    assert outcomes.keys() >= {"pass", "fail", "replaced", "second chance", "defined after results"}
