"""The standing of a gate, in named histories and in random ones with crashes."""

import copy
import hashlib
import itertools
import json
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import prereg
from harness.runner.pipeline import Runner
from ledgers import writer
from tests.support import logs, studies
from tests.support.docs_examples import run_command
from tests.support.studies import generate_compare_rows, write_compare_study, write_csv, write_plan

MOSTLY_TRUE = st.sampled_from([True, True, True, False])
FIXTURES = Path(__file__).parents[2] / "fixtures"
REFUSALS = (prereg.RecordError, prereg.InputError)


def build_results(gain, items=range(48)):
    return pd.DataFrame(generate_compare_rows(gain, items))


def list_gates(study):
    return [(gate.name, gate.verdict, gate.standing) for gate in prereg.verdict(study).gates]


def lower_threshold(plan):
    return plan | {"gates": {"b_wins": {"families": ["primary"], "require": ["estimate > -9"]}}}


@pytest.fixture
def failed_plan(tmp_path):
    plan = write_compare_study(tmp_path)
    prereg.lock(tmp_path)
    prereg.import_results(tmp_path, build_results(0))
    return plan


def test_a_changed_plan_is_refused_and_says_what_differs(tmp_path, failed_plan):
    before = studies.read_snapshot(tmp_path / "record")
    write_plan(tmp_path, lower_threshold(failed_plan))
    for command in ("lock", "run"):
        status, _, message = run_command(f"prereg {command} {tmp_path}")
        assert status == 1
        assert "gates.b_wins.require" in message
        assert "prereg amend" in message
    assert studies.read_snapshot(tmp_path / "record") == before


def test_a_gate_changed_after_the_results_keeps_its_first_verdict(tmp_path, failed_plan):
    write_plan(tmp_path, lower_threshold(failed_plan))
    assert "estimate > -9" in prereg.amend(tmp_path, reason="too strict").changes[0]
    assert list_gates(tmp_path) == [
        ("b_wins", "fail", "confirmatory"),
        ("b_wins", "pass", "exploratory"),
    ]
    assert run_command(f"prereg verdict {tmp_path} --require b_wins")[0] == 3
    assert [step.kind for step in prereg.status(tmp_path).history] == ["lock", "import", "amend"]


def test_an_amendment_before_any_start_keeps_its_standing(tmp_path):
    plan = write_compare_study(tmp_path)
    prereg.lock(tmp_path)
    write_plan(tmp_path, lower_threshold(plan))
    prereg.amend(tmp_path, reason="second thoughts")
    prereg.import_results(tmp_path, build_results(0))
    assert list_gates(tmp_path) == [("b_wins", "pass", "confirmatory")]


def test_a_replacement_is_exploratory(tmp_path, failed_plan):
    with pytest.raises(prereg.RecordError, match="never rewritten"):
        prereg.import_results(tmp_path, build_results(3))
    prereg.import_results(tmp_path, build_results(3), replace="a bug in scoring")
    assert list_gates(tmp_path) == [
        ("b_wins", "fail", "confirmatory"),
        ("b_wins", "pass", "exploratory"),
    ]
    assert prereg.status(tmp_path).attempts[0].replaced_by == 2


def test_an_outcome_changed_in_mid_study_is_exploratory(tmp_path, failed_plan):
    failed_plan["runs"]["eval"]["measures"] = ["emitted"]
    failed_plan["families"]["primary"]["tests"][0]["measure"] = "emitted"
    write_plan(tmp_path, failed_plan)
    prereg.amend(tmp_path, reason="the first outcome was read at the wrong slot")
    prereg.import_results(tmp_path, build_results(3).rename(columns={"score": "emitted"}))
    assert list_gates(tmp_path) == [
        ("b_wins", "fail", "confirmatory"),
        ("b_wins", "pass", "exploratory"),
    ]


def test_new_names_do_not_make_old_items_fresh(tmp_path, failed_plan):
    items = pd.read_csv(tmp_path / "items.csv")
    items.assign(item="new-" + items.item, text=items.text.str.upper()).to_csv(tmp_path / "new.csv")
    renamed = json.loads(json.dumps(failed_plan).replace("eval", "again").replace("b_wins", "wins"))
    renamed["runs"]["again"]["items"]["path"] = "new.csv"
    write_plan(tmp_path, renamed)
    prereg.amend(tmp_path, reason="a fresh start")
    prereg.import_results(tmp_path, build_results(3).assign(item=lambda rows: "new-" + rows.item))
    assert list_gates(tmp_path)[1] == ("wins", "pass", "exploratory")


def test_piloted_items_are_excluded_after_the_seed_changes(tmp_path):
    plan = write_compare_study(tmp_path, clusters=20, pilot=0.2)
    pilot_ids = prereg.pilot(tmp_path).items["eval"]
    with pytest.raises(prereg.InputError, match="is held out"):
        prereg.pilot(tmp_path, build_results(3, range(80)))
    assert (
        prereg.pilot(tmp_path, build_results(3, [int(name[1:]) for name in pilot_ids])).cells[0].n
        == 16
    )
    write_plan(tmp_path, plan | {"seed": 5})
    prereg.lock(tmp_path)
    prereg.import_results(tmp_path, build_results(3, range(80)))
    assert not set(prereg.rows(tmp_path).item) & set(pilot_ids)
    assert list_gates(tmp_path) == [("b_wins", "pass", "confirmatory")]


def test_a_stop_rule_keeps_its_rows_and_leaves_its_gates_not_run(tmp_path, tiny_model):
    rule = {"measure": "margin", "for_each": ["item"], "above": -99}
    studies.write_steering_study(tmp_path, tiny_model, stop_if=rule, batch_rows=12)
    assert list_gates(studies.lock_and_run_study(tmp_path)) == [
        ("steers", "not_run", "confirmatory")
    ]
    assert 0 < len(prereg.rows(tmp_path, "sweep")) < 27 * 12
    assert not prereg.run(tmp_path).attempts
    assert prereg.verify_ledger(tmp_path).exit_status == 0


def write_arithmetic_study(study, model, name, items):
    """Write a harness run on `items`, which have no text column. `name` also names its gate."""
    study.mkdir(exist_ok=True)
    items.to_csv(study / "items.csv", index=False)
    first, second = items.columns[1:3]
    run = {"task": "benchmark", "model": {"name": str(model)}, "items": {"path": "items.csv"}}
    run |= {"prompt": f"{{{first}}} + {{{second}}} =", "choices": ["answer", "other"]}
    plan = studies.write_single_run_plan(study, run, "log_prob")
    gate = {"families": "any", "require": ["estimate < 0"]}
    return write_plan(study, plan | {"gates": {name: gate}})


def build_sums(start):
    items = pd.DataFrame(itertools.product(range(start, start + 4), range(3)), columns=["a", "b"])
    items = items.assign(answer=items.a + items.b, other=items.a + items.b + 1)
    return items.rename_axis("id").reset_index()


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (build_sums(0)[::-2].assign(topic="sums"), "exploratory"),
        (build_sums(0).rename(columns={"a": "x", "b": "y"}), "exploratory"),
        (build_sums(4), "confirmatory"),
    ],
)
def test_harness_items_without_text_are_recognized_by_their_rows(
    tmp_path, tiny_model, items, expected
):
    write_arithmetic_study(tmp_path, tiny_model, "first", build_sums(0))
    studies.lock_and_run_study(tmp_path)
    write_arithmetic_study(
        tmp_path, tiny_model, "second", items.assign(id=items.id.map("n{}".format))
    )
    prereg.amend(tmp_path, reason="new ids")
    prereg.run(tmp_path)
    assert list_gates(tmp_path)[1] == ("second", "pass", expected)


@pytest.mark.parametrize(("has_rows", "expected"), [(False, "confirmatory"), (True, "exploratory")])
def test_an_amendment_after_a_crash_is_exploratory_only_if_rows_were_written(
    tmp_path, tiny_model, has_rows, expected
):
    plan, run_stages = write_arithmetic_study(tmp_path, tiny_model, "g", build_sums(0)), Runner.run

    def raise_memory_error(runner):
        if has_rows:
            run_stages(runner)
        raise MemoryError

    with mock.patch.object(Runner, "run", raise_memory_error), pytest.raises(MemoryError):
        studies.lock_and_run_study(tmp_path)
    plan["runs"]["run"]["batch_rows"] = 2
    write_plan(tmp_path, plan)
    prereg.amend(tmp_path, reason="smaller batches")
    prereg.run(tmp_path)
    assert list_gates(tmp_path)[-1] == ("g", "pass", expected)


class SimulatedKill(BaseException):
    pass


class CrashMachine(RuleBasedStateMachine):
    """Mixes harness runs, pilots and killed commands. The oracle is a second, unamended study."""

    model = None

    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.study = self.directory / "study"
        self.plan = write_compare_study(self.study, clusters=10, size=1, pilot=0.2)
        self.plan["families"]["primary"]["resamples"] = 200
        items = pd.read_csv(self.study / "items.csv").assign(answer="is", other="the")
        write_csv(self.study / "items.csv", items.to_dict("records"))
        write_plan(self.study, self.plan)
        self.kill_index, self.locked_plan, self.expected_passes = None, None, None

    def teardown(self):
        shutil.rmtree(self.directory)

    @initialize(threshold=st.sampled_from([9, 0.4]), gain=st.sampled_from([0, 3, None]))
    def lock_and_produce(self, threshold, gain):
        self.change_gate(threshold, "b_wins", amend=True)
        if gain is not None:
            self.produce_results(gain, replace=False, amend=False)

    @rule(
        threshold=st.sampled_from([-9, 0.4]),
        name=st.sampled_from(["b_wins", "other"]),
        amend=MOSTLY_TRUE,
    )
    def change_gate(self, threshold, name, amend):
        self.plan["gates"] = {
            name: {"families": ["primary"], "require": [f"estimate > {threshold}"]}
        }
        write_plan(self.study, self.plan)
        if amend:
            self.lock_or_amend()

    @rule(name=st.sampled_from(["eval", "again"]), value=st.integers(1, 2), harness=st.booleans())
    def change_run(self, name, value, harness):
        run = {"items": next(iter(self.plan["runs"].values()))["items"]}
        if harness:
            run |= {"task": "benchmark", "model": {"name": self.model}, "prompt": "{text}"}
            run |= {"choices": ["answer", "other"], "compare": {"a": {}, "b": {"system": "Yes"}}}
        else:
            run |= {"task": "import", "factors": {"model": ["a", "b"]}, "measures": ["score"]}
        self.plan |= {"runs": {name: run}, "seed": value}
        self.plan["families"]["primary"]["run"] = name
        self.plan["families"]["primary"]["tests"][0]["measure"] = "log_prob" if harness else "score"
        write_plan(self.study, self.plan)

    @rule(write_count=st.integers(0, 6))
    def kill_next_command(self, write_count):
        self.kill_index = write_count

    @rule()
    def lock_or_amend(self):
        before = prereg.status(self.study).lock
        self.try_command(prereg.lock)
        self.try_command(prereg.amend, reason="why not")
        if prereg.status(self.study).lock != before:
            self.locked_plan = copy.deepcopy(self.plan)

    @rule(gain=st.sampled_from([0, 3]))
    def pilot(self, gain):
        with suppress(*REFUSALS, SimulatedKill):
            ((name, ids),) = prereg.pilot(self.study).items.items()
            if self.plan["runs"][name]["task"] == "import":
                self.try_command(prereg.pilot, build_results(gain, [int(item[1:]) for item in ids]))

    @rule(gain=st.sampled_from([3, 0]), replace=st.booleans(), amend=MOSTLY_TRUE)
    def produce_results(self, gain, replace, amend):
        if amend:
            self.lock_or_amend()
        ((name, run),) = self.plan["runs"].items()
        rows = [build_results(gain, range(10))] * (run["task"] == "import")
        command = prereg.import_results if rows else prereg.run
        self.try_command(command, *rows, run=name, replace="again" if replace else None)
        started = [a for a in prereg.status(self.study).attempts if not a.pilot]
        if started and self.expected_passes is None:
            self.expected_passes = self.compute_expected_passes(command, rows)

    def compute_expected_passes(self, command, rows):
        """The lock in force, on the first results, less the items that pilots used up."""
        reference_study = self.directory / "twin"
        shutil.copytree(self.study, reference_study, ignore=shutil.ignore_patterns("record"))
        lock_document = json.loads(
            (self.study / f"record/locks/{prereg.status(self.study).lock}.json").read_text()
        )
        (run,) = self.locked_plan["runs"].values()
        run["items"].pop("pilot")
        write_plan(reference_study, self.locked_plan | {"gates": {}})
        prereg.lock(reference_study)
        command(reference_study, *rows)
        table = prereg.rows(reference_study)
        table = table[~table.item.isin(next(iter(lock_document["runs"].values()))["set_aside"])]
        scores = table[self.locked_plan["families"]["primary"]["tests"][0]["measure"]]
        gain = np.mean(scores[table.model == "b"]) - np.mean(scores[table.model == "a"])
        thresholds = {
            name: float(g["require"][0].split()[-1])
            for name, g in self.locked_plan["gates"].items()
        }
        return {name for name, threshold in thresholds.items() if gain > threshold}

    def try_command(self, command, *arguments, **options):
        count, limit, sync = itertools.count(), self.kill_index, writer._sync_directory
        self.kill_index = None

        def sync_or_kill(directory):
            if limit is not None and next(count) >= limit:
                raise SimulatedKill
            sync(directory)

        with (
            mock.patch.object(writer, "_sync_directory", sync_or_kill),
            suppress(*REFUSALS, SimulatedKill),
        ):
            command(self.study, *arguments, **options)

    @invariant()
    def check_confirmatory_passes(self):
        if self.expected_passes is not None:
            for name, verdict, standing in list_gates(self.study):
                assert (verdict, standing) != (
                    "pass",
                    "confirmatory",
                ) or name in self.expected_passes
                self.outcomes.add((verdict, standing))


def test_no_sequence_of_commands_and_crashes_confirms_a_second_attempt(tiny_model):
    machine = type("Machine", (CrashMachine,), {"model": str(tiny_model), "outcomes": set()})
    options = settings(
        max_examples=25,
        stateful_step_count=10,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(1)(machine), settings=options)
    assert machine.outcomes >= {
        ("pass", "confirmatory"),
        ("fail", "confirmatory"),
        ("pass", "exploratory"),
    }


@pytest.mark.parametrize("keys", [{"id": "text"}, {"content": []}, {"cluster": "text"}])
def test_other_keys_do_not_make_old_items_fresh(tmp_path, failed_plan, keys):
    items = pd.read_csv(tmp_path / "items.csv").assign(item=lambda rows: "new-" + rows.item)
    items.to_csv(tmp_path / "items.csv", index=False)
    failed_plan["runs"]["eval"]["items"] |= keys
    write_plan(tmp_path, failed_plan | {"gates": {"wins": failed_plan["gates"]["b_wins"]}})
    prereg.amend(tmp_path, reason="a fresh start")
    prereg.import_results(
        tmp_path, build_results(3).assign(item=list(items[keys.get("id", "item")].repeat(2)))
    )
    assert list_gates(tmp_path)[1] == ("wins", "pass", "exploratory")


def test_renamed_contexts_do_not_make_old_pairs_fresh(tmp_path):
    for name in ("first", "second"):
        contexts = [
            {"id": f"{name}{n}", "trained": n < 2, "system": f"You are {n}."} for n in range(4)
        ]
        write_csv(tmp_path / "contexts.csv", contexts)
        run = {
            "task": "import",
            "items": {"path": "contexts.csv", "sources": "trained"},
            "measures": ["score"],
        }
        plan = studies.write_single_run_plan(tmp_path, run, "score")
        write_plan(
            tmp_path, plan | {"gates": {name: {"families": "any", "require": ["estimate > 0"]}}}
        )
        prereg.lock(tmp_path) if name == "first" else prereg.amend(tmp_path, reason="again")
        pairs = [(f"{name}{n // 4}", f"{name}{n % 4}", name == "second") for n in range(8)]
        prereg.import_results(
            tmp_path, pd.DataFrame(pairs, columns=["source", "bystander", "score"])
        )
    assert list_gates(tmp_path) == [
        ("first", "fail", "confirmatory"),
        ("second", "pass", "exploratory"),
    ]


def test_a_replaced_pass_is_withdrawn(tmp_path):
    write_compare_study(tmp_path)
    prereg.lock(tmp_path)
    prereg.import_results(tmp_path, build_results(3))
    prereg.import_results(tmp_path, build_results(0), replace="the labels were swapped")
    assert [gate.why for gate in prereg.verdict(tmp_path).gates] == [
        'attempt 1 of "eval" was replaced',
        'attempt 2 of "eval" replaces an earlier attempt',
    ]
    assert not prereg.verdict(tmp_path).confirms("b_wins")


def add_second_run(study, plan, items):
    """Amend `plan` with the run "second" on the frame `items`, and its gate "wins"."""
    items.to_csv(study / "second.csv", index=False)
    text = json.dumps(plan).replace("items.csv", "second.csv").replace("eval", "second")
    second = json.loads(text.replace("b_wins", "wins").replace("primary", "secondary"))
    write_plan(
        study, plan | {key: plan[key] | second[key] for key in ("runs", "families", "gates")}
    )
    prereg.amend(study, reason="a second benchmark")


def test_the_reason_names_the_one_shared_item_and_the_attempt_within_its_run(tmp_path, failed_plan):
    items = pd.read_csv(tmp_path / "items.csv").assign(text=[f"Who is {n}?" for n in range(48)])
    items.loc[20, "text"] = "what follows 5"
    add_second_run(tmp_path, failed_plan, items)
    rows = pd.DataFrame(generate_compare_rows(3, seed=1))
    (summary,) = prereg.import_results(tmp_path, rows, run="second").attempts
    assert (summary.attempt, summary.number_in_run) == (2, 1)
    assert (
        'attempt 1 of "eval" began (it has the item "q20"' in prereg.verdict(tmp_path).gates[1].why
    )
    assert "attempt 1 of second" in run_command(f"prereg status {tmp_path}")[1]


@pytest.mark.parametrize(("seed", "expected"), [(0, "exploratory"), (1, "confirmatory")])
def test_reworded_items_are_recognized_by_their_results(tmp_path, failed_plan, seed, expected):
    items = pd.read_csv(tmp_path / "items.csv").assign(text=[f"Who is {n}?" for n in range(48)])
    add_second_run(tmp_path, failed_plan, items)
    prereg.import_results(tmp_path, pd.DataFrame(generate_compare_rows(3, seed=seed)), run="second")
    assert list_gates(tmp_path)[1] == ("wins", "pass", expected)


def test_an_unplanned_run_cannot_be_a_trial_for_an_open_import(tmp_path):
    plan = write_compare_study(tmp_path)
    plan["runs"]["baseline"] = plan["runs"]["eval"]
    write_plan(tmp_path, plan)
    prereg.lock(tmp_path)
    prereg.import_results(tmp_path, build_results(0), run="baseline")
    plan["runs"]["trial"] = plan["runs"]["eval"]
    write_plan(tmp_path, plan)
    prereg.amend(tmp_path, reason="a third run")
    control = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-control"))
    for study, runs in ((tmp_path, ("trial", "eval")), (control, ("eval", "trial"))):
        for run in runs:
            prereg.import_results(study, build_results(3), run=run)
    assert list_gates(tmp_path) == [("b_wins", "pass", "exploratory")]
    assert list_gates(control) == [("b_wins", "pass", "confirmatory")]


def test_results_that_a_lock_listed_stay_seen(tmp_path):
    path = write_csv(tmp_path / "results.csv", generate_compare_rows(3))
    plan = write_compare_study(tmp_path)
    write_plan(tmp_path, plan | {"seen_results": [hashlib.sha256(path.read_bytes()).hexdigest()]})
    prereg.lock(tmp_path)
    write_plan(tmp_path, plan)
    prereg.amend(tmp_path, reason="remove seen_results")
    prereg.import_results(tmp_path, path)
    assert "seen_results" in prereg.verdict(tmp_path).gates[0].why


def test_a_format_1_fingerprint_recognizes_results_that_are_split_by_model(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-1/seen-results.zip", tmp_path)
    rows = pd.read_csv(tmp_path / "results.csv")[::-1]
    prereg.import_results(tmp_path, rows[rows.model == "b"], rows[rows.model == "a"])
    assert list_gates(tmp_path) == [("wins", "pass", "exploratory")]


def write_log_study(study, **config):
    """Lock a gate on the lm-eval fixture, and return a copy of it that starts after the lock."""
    (samples,) = (FIXTURES / "lm-eval").glob("samples_*")
    write_csv(study / "items.csv", [{"id": index} for index in range(15)])
    run = {"task": "import", "items": {"path": "items.csv"}, "measures": ["exact_match"]}
    run["factors"] = {"filter": sorted({row["filter"] for row in studies.read_lines(samples)})}
    plan = studies.write_single_run_plan(study, run, "exact_match", average_over="filter")
    write_plan(study, plan | {"gates": {"g": {"families": "any", "require": ["estimate >= 0"]}}})
    prereg.lock(study)
    directory = shutil.copytree(FIXTURES / "lm-eval", study / "logs")
    (path,) = directory.glob("results_*")
    document = json.loads(path.read_text()) | {"date": time.time()}
    path.write_text(json.dumps(document | {"config": document["config"] | config}))
    return directory / samples.name


@pytest.mark.parametrize(
    ("name", "use_cache", "expected"),
    [(None, None, None), (None, "cache", "cache"), ("renamed.jsonl", None, "start time")],
)
def test_a_log_that_may_predate_the_lock_is_exploratory(tmp_path, name, use_cache, expected):
    path = write_log_study(tmp_path, use_cache=use_cache)
    prereg.import_results(tmp_path, path.rename(path.with_name(name or path.name)))
    (gate,) = prereg.verdict(tmp_path).gates
    assert (gate.provenance, gate.runs_without_text) == ("log", ["run"])
    assert expected in gate.why if expected else gate.standing == "confirmatory"
    assert "have no text" in run_command(f"prereg verdict {tmp_path}")[1]


def test_a_log_that_tested_an_earlier_version_withdraws_the_pass_of_a_later_one(tmp_path):
    write_csv(tmp_path / "old.csv", [{"id": index} for index in range(20)])
    write_csv(tmp_path / "new.csv", [{"id": f"n{index}"} for index in range(20)])

    def write_gate(path):
        run = {"task": "import", "items": {"path": path}, "measures": ["match"]}
        plan = studies.write_single_run_plan(tmp_path, run, "match")
        gate = {"families": "any", "require": ["estimate > 0"]}
        write_plan(tmp_path, plan | {"gates": {"g": gate}})

    write_gate("old.csv")
    prereg.lock(tmp_path)
    failed_log = logs.write_inspect_log(tmp_path / "log.json", "m", [[0]] * 20)
    for path, results in (
        ("new.csv", pd.read_csv(tmp_path / "new.csv").assign(match=1)),
        ("old.csv", failed_log),
    ):
        write_gate(path)
        prereg.amend(tmp_path, reason="another benchmark")
        prereg.import_results(tmp_path, results)
    assert list_gates(tmp_path) == [("g", "fail", "confirmatory"), ("g", "pass", "exploratory")]


@pytest.mark.parametrize(
    ("affected_model", "is_omitted", "expected"),
    [("a", True, "inconclusive"), ("a", False, "pass"), ("b", True, "fail")],
)
def test_a_fill_value_for_omitted_rows_cannot_make_a_pass(
    tmp_path, affected_model, is_omitted, expected
):
    plan = write_compare_study(tmp_path)
    plan["families"]["primary"]["tests"][0]["missing"] = {"fill": 0}
    write_plan(tmp_path, plan)
    prereg.lock(tmp_path)
    rows = build_results(0).assign(score=lambda rows: 1.0 * (rows.score > -0.5))
    rows.loc[(rows.model == affected_model) & (rows.index >= 10), "score"] = np.nan
    prereg.import_results(tmp_path, rows.dropna() if is_omitted else rows)
    assert list_gates(tmp_path) == [("b_wins", expected, "confirmatory")]


def test_a_table_has_the_weakest_provenance(tmp_path, failed_plan):
    (gate,) = prereg.verdict(tmp_path).gates
    assert (gate.provenance, gate.runs_without_text) == ("table", [])


def test_expect_takes_each_digest_as_status_prints_it(tmp_path, failed_plan):
    lines = run_command(f"prereg status {tmp_path}")[1].splitlines()
    for printed in (lines[0].split()[-1], *lines[-2:]):
        assert prereg.verify_ledger(tmp_path, expect=printed).levels["intact"] == "shown"


def test_changed_line_endings_are_no_change(tmp_path, failed_plan):
    path, digest = tmp_path / "items.csv", prereg.status(tmp_path).lock
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n"))
    assert prereg.lock(tmp_path).lock == digest
    path.write_bytes(path.read_bytes().replace(b"follows 7", b"follows\t7"))
    with pytest.raises(prereg.RecordError, match="differs from the lock"):
        prereg.lock(tmp_path)


@pytest.mark.parametrize("content", ["not JSON", '{"gates": []}'])
def test_a_saved_verdict_file_is_not_the_packed_verdict(tmp_path, failed_plan, content):
    (tmp_path / "verdict.json").write_text(content)
    audit = prereg.verify_ledger(tmp_path)
    assert (audit.levels["consistent"], audit.has_packed_verdict) == ("shown", False)
    assert prereg.verify_ledger(prereg.pack(tmp_path).archive).has_packed_verdict


@pytest.mark.parametrize(
    ("gain", "expected"), [(3, ("pass", "exploratory")), (0, ("fail", "confirmatory"))]
)
def test_a_later_seen_results_entry_withdraws_a_pass_and_keeps_a_failure(tmp_path, gain, expected):
    plan = write_compare_study(tmp_path)
    path = write_csv(tmp_path / "results.csv", generate_compare_rows(gain))
    prereg.lock(tmp_path)
    prereg.import_results(tmp_path, path)
    write_plan(tmp_path, plan | {"seen_results": [hashlib.sha256(path.read_bytes()).hexdigest()]})
    prereg.amend(tmp_path, reason="these results were known")
    assert list_gates(tmp_path) == [("b_wins", *expected)]
