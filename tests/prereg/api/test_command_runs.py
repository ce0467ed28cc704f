import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import prereg
from ledgers.tables import serialize_table
from prereg.study.command_arguments import (
    expand_placeholders,
    find_secret_option,
    redact_directories,
)
from tests.support import logs, studies
from tests.support.docs_examples import run_command
from tests.support.forgery import Forgery

ITEM_COUNT = 48
# The script scores each item as the number of its own invocation, plus 10 for the model b.
# behavior.json, which is not locked, selects a fault for each invocation.
SCRIPT = """
import csv, json, os, signal, sys, time
from pathlib import Path

model, items_path, output_directory = sys.argv[1:4]
with open("calls.jsonl", "a") as calls:
    items = [row["item"] for row in csv.DictReader(open(items_path))]
    journal = sorted(os.listdir("record/journal"))
    calls.write(json.dumps({"arguments": sys.argv[1:], "items": items, "journal": journal}) + "\\n")
number = len(Path("calls.jsonl").read_text().splitlines())
behavior = json.loads(Path("behavior.json").read_text()).get(str(number))
if behavior == "no_output":
    sys.exit(2)
if behavior in ("all_items", "unknown_item") or os.path.exists("ignore_items"):
    items = [row["item"] for row in csv.DictReader(open("items.csv"))]
lines = [f"{item},{number + 10 * (model == 'b')}\\n" for item in items]
lines = {
    "partial": lines[:20],
    "error": lines[:20],
    "killed": [*lines[:20], lines[-1][:-2]],
    "wrapper_killed": [*lines[:20], lines[-1][:-2]],
    "open_quote": [*lines[:20], f'{items[-1]},"1\\n\\n2'],
    "parent_killed": lines[:20],
    "parent_interrupted": lines[:20],
    "bad_value": [f"{items[0]},ERROR\\n", *lines[1:]],
    "duplicates": lines * 2,
    "unknown_item": ["unknown,1\\n", *lines],
}.get(behavior, lines)
print("scoring", model)
Path(output_directory, "config.json").write_text('{"model": "x"}')
if behavior != "no_file":
    Path(output_directory, "scores.csv").write_text("item,score\\n" + "".join(lines))
if behavior == "other_files":
    Path(output_directory, "summary.csv").write_text(f"model,score\\n{model},0.5\\n")
    name = os.fsdecode(b"scores-\\xff.csv")
    Path(output_directory, "scores.csv").rename(Path(output_directory, name))
    Path(output_directory, "latest.csv").symlink_to(name)
if behavior in ("killed", "open_quote"):
    os.kill(os.getpid(), signal.SIGKILL)
if behavior == "wrapper_killed":
    sys.exit(137)
if behavior in ("parent_killed", "parent_interrupted"):
    os.kill(os.getppid(), signal.SIGKILL if behavior == "parent_killed" else signal.SIGINT)
    time.sleep(0.3)
if behavior == "edit_script":
    Path("score.py").write_text("raise SystemExit(1)")
sys.exit(behavior in ("error", "error_at_exit"))
"""
COMMAND = [sys.executable, "score.py", "{model}", "{items}", "{output_directory}"]


def write_study(study, behavior=None, missing="error", pilot=None, **run_keys):
    plan = studies.write_compare_study(study, **({"pilot": pilot} if pilot else {}))
    plan["runs"]["eval"] |= {"task": "command", "command": COMMAND, "for_each": ["model"]}
    plan["runs"]["eval"] |= run_keys
    plan["families"]["primary"]["tests"][0]["missing"] = missing
    (study / "score.py").write_text(SCRIPT)
    (study / "behavior.json").write_text(json.dumps(behavior or {}))
    return studies.write_plan(study, plan)


def lock_study(study, *arguments, **options):
    write_study(study, *arguments, **options)
    prereg.lock(study)


def get_scores(study, model):
    rows = prereg.rows(study)
    return rows[rows["model"] == model]["score"].tolist()


def read_calls(study):
    return studies.read_lines(study / "calls.jsonl")


def test_command_is_journalled_before_it_starts_and_its_rows_are_sealed(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.setenv("PROVIDER_API_KEY", "not-for-the-record")
    hostile = "x; touch injected $(touch injected)"
    lock_study(tmp_path, command=[*COMMAND, hostile, f"--cache={tmp_path}/cache"])
    (summary,) = prereg.run(tmp_path).attempts
    assert (summary.state, summary.rows, summary.missing_rows) == ("sealed", 2 * ITEM_COUNT, 0)
    assert (get_scores(tmp_path, "a"), get_scores(tmp_path, "b")) == ([1] * 48, [12] * 48)
    first, second = read_calls(tmp_path)
    assert (len(first["journal"]), len(second["journal"])) == (2, 4)
    assert first["arguments"][3:] == [hostile, f"--cache={tmp_path}/cache"]
    assert not (tmp_path / "injected").exists()
    captured = capfd.readouterr()
    assert ("scoring b" in captured.err, captured.out) == (True, "")
    kinds = [step.kind for step in prereg.status(tmp_path).history]
    assert kinds == ["lock", "invoke", "output", "invoke", "output", "seal"]

    contents = studies.read_snapshot(tmp_path / "record")
    assert SCRIPT.encode() in contents.values()
    for private in (tmp_path, Path(sys.executable).parent, "not-for-the-record"):
        assert not any(str(private).encode() in content for content in contents.values())
    assert prereg.run(tmp_path).attempts == []
    prereg.pack(tmp_path, output=tmp_path / "study.zip")
    assert prereg.verify_ledger(tmp_path / "study.zip").levels["consistent"] == "shown"
    assert {gate.standing for gate in prereg.verdict(tmp_path).gates} == {"confirmatory"}
    assert len(read_calls(tmp_path)) == 2


@pytest.mark.parametrize("ignores_items", [False, True])
@pytest.mark.parametrize(
    ("behavior", "message", "expected"),
    [
        ("error", "exited with status 1", [12] * 20 + [13] * 28),
        ("killed", "got signal 9", [12] * 20 + [13] * 28),
        ("wrapper_killed", "exited with status 137", [12] * 20 + [13] * 28),
        ("open_quote", "got signal 9", [12] * 20 + [13] * 28),
        ("partial", "28 of 96 rows are missing", [12] * 20 + [13] * 28),
        ("bad_value", '"score" is "ERROR"', [13] + [12] * 47),
        ("error_at_exit", "exited with status 1", [12] * 48),
        ("no_file", "48 of 96 rows are missing", [13] * 48),
        ("duplicates", "none was imported.*duplicate row", [13] * 48),
    ],
)
def test_a_retry_fills_in_missing_rows_and_replaces_none(
    tmp_path, behavior, message, expected, ignores_items
):
    lock_study(tmp_path, {"2": behavior})
    if ignores_items:
        (tmp_path / "ignore_items").touch()
    with pytest.raises(prereg.InputError, match=message):
        prereg.run(tmp_path)
    assert prereg.verdict(tmp_path).gates[0].verdict == "not_run"
    assert prereg.verify_ledger(tmp_path).levels["complete"] == "shown"
    (summary,) = prereg.run(tmp_path).attempts
    assert (summary.attempt, get_scores(tmp_path, "a")) == (1, [1] * 48)
    assert get_scores(tmp_path, "b") == expected
    retried_counts = [len(call["items"]) for call in read_calls(tmp_path)[2:]]
    assert retried_counts == ([expected.count(13)] if 13 in expected else [])
    assert prereg.verify_ledger(tmp_path).levels["complete"] == "shown"


@pytest.mark.skipif(sys.platform != "linux", reason="the script writes a name that is not UTF-8")
def test_a_summary_and_a_link_beside_the_results_are_skipped(tmp_path):
    lock_study(tmp_path, {"1": "other_files"})
    prereg.run(tmp_path)
    assert get_scores(tmp_path, "a") == [1] * 48
    assert prereg.verdict(tmp_path).gates[0].standing == "confirmatory"


def test_results_survive_the_death_of_prereg_and_cannot_be_deleted_for_a_retry(tmp_path):
    study, copy = tmp_path / "study", tmp_path / "copy"
    lock_study(study, {"1": "parent_killed"})
    program = Path(sys.executable).with_name("prereg")
    process = subprocess.run([program, "run", study], stderr=subprocess.DEVNULL)
    assert process.returncode == -signal.SIGKILL
    shutil.copytree(study, copy, ignore=shutil.ignore_patterns("outputs"))
    prereg.run(study)
    assert get_scores(study, "a") == [1] * 20 + [2] * 28
    with pytest.raises(prereg.RecordError, match="a retry may not replace"):
        prereg.run(copy)
    prereg.run(copy, run="eval", replace="the outputs were deleted")
    assert not prereg.verdict(copy).confirms("b_wins")


@pytest.mark.skipif(os.name != "posix", reason="the script sends SIGINT")
def test_an_interrupt_stores_what_was_written(tmp_path):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread receives signals")
    lock_study(tmp_path, {"1": "parent_interrupted"})
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            prereg.run(tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert prereg.status(tmp_path).history[-1].cause == "interrupted"
    shutil.rmtree(tmp_path / "outputs")
    prereg.run(tmp_path)
    assert get_scores(tmp_path, "a") == [1] * 20 + [2] * 28


def test_a_missing_policy_covers_absent_rows_but_no_unreadable_value(tmp_path):
    lock_study(tmp_path, {"1": "partial", "2": "bad_value"}, missing="drop")
    with pytest.raises(prereg.InputError, match="ERROR"):
        prereg.run(tmp_path)
    (summary,) = prereg.run(tmp_path).attempts
    audit = prereg.verify_ledger(tmp_path)
    assert (summary.rows, summary.missing_rows) == (audit.rows, audit.missing_rows) == (68, 28)


def test_a_pilot_scores_only_its_items_and_leaves_the_gate_confirmatory(tmp_path):
    write_study(tmp_path, pilot=0.25)
    pilot_ids = prereg.pilot(tmp_path).items["eval"]
    studies.lock_and_run_study(tmp_path)
    calls = read_calls(tmp_path)
    assert (tuple(calls[0]["items"]), len(calls[2]["items"])) == (pilot_ids, 36)
    assert set(calls[2]["items"]).isdisjoint(pilot_ids)
    assert prereg.verdict(tmp_path).gates[0].standing == "confirmatory"


@pytest.mark.parametrize("behavior", ["all_items", "unknown_item"])
def test_a_pilot_must_be_told_its_items_and_keep_to_them(tmp_path, behavior):
    write_study(tmp_path, pilot=0.25, command=[*COMMAND[:3], "items.csv", COMMAND[4]])
    with pytest.raises(prereg.InputError, match="would score the held-out"):
        prereg.pilot(tmp_path)
    write_study(tmp_path, {"1": behavior}, pilot=0.25)
    with pytest.raises(prereg.InputError, match="is held out"):
        prereg.pilot(tmp_path)
    assert prereg.verdict(studies.lock_and_run_study(tmp_path)).gates[0].standing == "exploratory"


def test_a_pilot_with_rejected_results_on_its_own_items_exposes_no_other(tmp_path):
    write_study(tmp_path, {"1": "duplicates"}, pilot=0.25)
    with pytest.raises(prereg.InputError, match="duplicate row"):
        prereg.pilot(tmp_path)
    assert prereg.verdict(studies.lock_and_run_study(tmp_path)).gates[0].standing == "confirmatory"


def fail_first_run(study, behavior):
    """Lock a gate that the script passes, and run it until the invocation in `behavior` fails."""
    plan = write_study(study, behavior)
    plan["gates"]["b_wins"]["require"] = ["estimate > 0"]
    studies.write_plan(study, plan)
    prereg.lock(study)
    with pytest.raises(prereg.InputError, match="Run it again"):
        prereg.run(study)
    return plan


def amend_plan(study, plan):
    studies.write_plan(study, plan)
    prereg.amend(study, reason="a revised plan")


@pytest.mark.parametrize(("behavior", "expected"), [("duplicates", False), ("error", True)])
def test_a_retry_after_rejected_results_confirms_no_pass(tmp_path, behavior, expected):
    fail_first_run(tmp_path, {"2": behavior})
    prereg.run(tmp_path)
    verdict = prereg.verdict(tmp_path)
    assert (verdict.gates[0].verdict, verdict.confirms("b_wins")) == ("pass", expected)


@pytest.mark.parametrize(
    ("behavior", "trial_name"), [("no_output", "eval"), ("error", "eval"), ("error", "trial")]
)
def test_a_trial_while_a_command_run_is_unfinished_confirms_no_pass(tmp_path, behavior, trial_name):
    plan = fail_first_run(tmp_path, {"1": behavior})
    trial = plan["runs"]["eval"] | {"command": [*COMMAND, "--trial"]}
    amend_plan(tmp_path, plan | {"runs": plan["runs"] | {trial_name: trial}})
    prereg.run(tmp_path, run=trial_name)
    amend_plan(tmp_path, plan)
    prereg.run(tmp_path)
    (gate,) = (gate for gate in prereg.verdict(tmp_path).gates if gate.attempts == {"eval": 1})
    assert (gate.verdict, gate.standing) == ("pass", "exploratory")


@pytest.mark.parametrize(
    ("behavior", "expected"),
    [
        ({"1": "no_output"}, True),
        ({"2": "no_output"}, False),
        ({"1": "no_file"}, False),
        ({"1": "error"}, False),
    ],
)
@pytest.mark.parametrize("is_command_amended", [True, False])
def test_an_amendment_after_a_failure_without_output_keeps_the_standing(
    tmp_path, behavior, expected, is_command_amended
):
    plan = fail_first_run(tmp_path, behavior)
    if is_command_amended:
        plan["runs"]["eval"]["command"] = [*COMMAND, "--corrected"]
    else:
        plan["gates"]["b_wins"]["require"] = ["estimate > 1"]
    amend_plan(tmp_path, plan)
    prereg.run(tmp_path)
    gates = prereg.verdict(tmp_path).gates
    assert (gates[-1].verdict, gates[-1].standing == "confirmatory") == ("pass", expected)
    assert len(gates) == (1 if expected else 2)


def test_an_edited_script_and_an_import_are_refused(tmp_path):
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/system.txt").write_text("Be brief.")
    lock_study(tmp_path, files=["prompts"])
    results = studies.write_csv(tmp_path / "results.csv", studies.generate_compare_rows(1))
    with pytest.raises(prereg.InputError, match="gets its rows from `prereg run`"):
        prereg.import_results(tmp_path, results)
    for path in (tmp_path / "score.py", tmp_path / "prompts/system.txt"):
        content = path.read_text()
        path.write_text(content + "# edited")
        with pytest.raises(prereg.RecordError, match=r"command\.files"):
            prereg.run(tmp_path)
        path.write_text(content)
    assert not (tmp_path / "calls.jsonl").exists()


def test_a_script_that_changes_between_invocations_is_not_started(tmp_path):
    lock_study(tmp_path, {"1": "edit_script"})
    with pytest.raises(prereg.RecordError, match=r"score\.py has changed"):
        prereg.run(tmp_path)
    assert prereg.status(tmp_path).history[-1].levels == {"model": "a"}


def test_the_audit_detects_a_sealed_value_that_was_not_the_first(tmp_path):
    lock_study(tmp_path)
    prereg.run(tmp_path)
    forgery = Forgery(tmp_path)
    name = next(name for name in forgery.files if "instances-" in name)
    table = parquet.read_table(tmp_path / "record" / name)
    scores = pa.array([0.0, *table["score"].to_pylist()[1:]])
    forgery.files[name] = serialize_table(
        table.drop_columns("score").append_column("score", scores)
    )
    assert "than the first" in prereg.verify_ledger(forgery.write_record()).notes["complete"]


def lock_log_study(study):
    """Lock a command that moves the next of the prepared logs into its output directory."""
    code = "import glob, shutil, sys; shutil.move(min(glob.glob('prepared/*')), sys.argv[1])"
    run = {"task": "command", "items": {"path": "items.csv"}, "measures": ["match"]}
    studies.write_csv(study / "items.csv", [{"id": index} for index in range(20)])
    run["command"] = [sys.executable, "-c", code, "{output_directory}"]
    plan = studies.write_single_run_plan(study, run, "match", missing="drop")
    gates = {"any": {"families": "any", "require": ["estimate >= 0"]}}
    studies.write_plan(study, plan | {"gates": gates})
    prereg.lock(study)


def test_the_rows_of_an_unfinished_log_are_kept_and_do_not_end_the_run(tmp_path):
    lock_log_study(tmp_path)
    logs.write_inspect_log(tmp_path / "prepared/1.json", "m", [[0]] * 15, status="cancelled")
    logs.write_inspect_log(tmp_path / "prepared/2.json", "m", [[1]] * 20)
    with pytest.raises(prereg.InputError, match="cancelled"):
        prereg.run(tmp_path)
    prereg.run(tmp_path)
    assert prereg.rows(tmp_path)["match"].tolist() == [0] * 15 + [1] * 5
    assert prereg.verdict(tmp_path).confirms("any")


def test_a_command_that_copies_an_older_log_confirms_nothing(tmp_path):
    logs.write_inspect_log(tmp_path / "prepared/1.json", "m", [[1]] * 20)
    lock_log_study(tmp_path)
    prereg.run(tmp_path)
    assert prereg.verdict(tmp_path).gates[0].standing == "exploratory"


def test_an_absent_program_starts_no_attempt(tmp_path):
    lock_study(tmp_path, command=["./absent-program", "{output_directory}"])
    status, _, error = run_command(f"prereg run {tmp_path}")
    assert (status, "not an executable file" in error) == (2, True)
    assert prereg.status(tmp_path).attempts == []


@pytest.mark.parametrize(
    ("run_keys", "message"),
    [
        ({"command": COMMAND[:-1]}, "no argument has"),
        ({"command": [*COMMAND, "{modle}"]}, r"\{modle\} is neither"),
        ({"command": [*COMMAND, "model=x,api_key=abc"]}, "passes a credential"),
        ({"command": [*COMMAND, "{item_tasks}"]}, 'need a column "task"'),
        ({"factors": {"model": ["a", "b", "/home/user/c"]}}, "has an absolute path"),
        ({"factors": {"model": ["a", "b", "c,api_key=abc"]}}, "passes a credential"),
        ({"command": "python score.py"}, "list"),
        ({"for_each": ["seed"]}, "takes factors of the run"),
        ({"files": ["absent.yaml"]}, "absent.yaml"),
        ({"files": ["."]}, "contains the record"),
    ],
)
def test_an_invalid_command_is_refused_before_the_lock(tmp_path, run_keys, message):
    write_study(tmp_path, **run_keys)
    with pytest.raises(prereg.InputError, match=message):
        prereg.check(tmp_path)


def test_placeholders_expand_once_and_other_braces_are_text():
    arguments = ['{"stop": {"a": 1}}', "{{model}}", "m={model}"]
    expanded = expand_placeholders(arguments, {"model": "{items}"})
    assert expanded == ['{"stop": {"a": 1}}', "{model}", "m={items}"]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--api-key", "--api-key"),
        ("pretrained=x,token=hf_1", "token"),
        ("OPENAI_API_KEY=1", "OPENAI_API_KEY"),
        ("AWS_SECRET_ACCESS_KEY=1", "AWS_SECRET_ACCESS_KEY"),
        ("--client-secret", "--client-secret"),
        ("score --api-key abc", "--api-key"),
        ('{"model": "x", "api_key": "abc"}', "api_key"),
        ("Authorization: Bearer abc", "Authorization"),
        ("x-api-key: abc", "api-key"),
        ("base_url=https://user:abc@host.invalid/v1", "://"),
        ("https://host.invalid/v1?key=abc", "?key"),
        ("sk-proj-" + "a1" * 16, "sk-"),
        ("add_bos_token=True,max_tokens=5,tokenizer=x", None),
        ('score --api-key "$KEY" -H "Authorization: Bearer $KEY"', None),
        ("--answer-key", None),
        ("http://localhost:8000/v1", None),
        ("Keep the password: secret", None),
        ("password", None),
    ],
)
def test_credentials_are_recognized(argument, expected):
    assert find_secret_option([argument]) == expected


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("pretrained=/data/user/{model},x=1", "pretrained=HASH/{model},x=1"),
        ("hf//data/user/base", "hf/HASH/base"),
        ("file:///data/user/x", "file://HASH/x"),
        ("-I/data/user/x", "-IHASH/x"),
        ("[/data/user/x]", "[HASH/x]"),
        ("data:/data/user/x", "data:HASH/x"),
        ("/home/user", "HASH/"),
        ("/Users/user name/x", "HASH/x"),
        ("C:/Users/user/x", "HASH/x"),
        ("C:\\Users\\user\\x", "HASH/x"),
        ("~user/x", "HASH/x"),
        ("cd /home/user && python tasks/a.py", "cd HASH/ && python tasks/a.py"),
        ("http://localhost:8000/v1/completions", "http://localhost:8000/v1/completions"),
        ("hf/org/base", "hf/org/base"),
        ("{output_directory}/logs/x", "{output_directory}/logs/x"),
    ],
)
def test_the_directory_of_an_absolute_path_is_redacted(argument, expected):
    assert re.sub(r"<[0-9a-f]{12}>", "HASH", redact_directories(argument)) == expected
