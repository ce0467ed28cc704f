"""Run the real lm-eval and Inspect through `task: command`, and compare with their own scores."""

import json
import re
import shutil
import statistics
import subprocess
from importlib.util import find_spec

import pytest

import prereg
from prereg.plan.document import read_document
from tests.support import studies
from tests.support.docs_examples import DOCS, run_examples
from tests.support.tiny_models import save_tiny_model

BASELINE, CANDIDATE = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

needs_lm_eval = pytest.mark.skipif(not find_spec("lm_eval"), reason="lm-eval is not installed")
needs_inspect = pytest.mark.skipif(
    not shutil.which("inspect"), reason="Inspect's program `inspect` is not on the PATH"
)


@pytest.fixture(autouse=True)
def _isolate_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def compute_reported_macro_gain(study):
    """Return the gain from lm-eval's own results files of the last two invocations."""
    paths = sorted(study.glob("outputs/*/*/results/*/results_*.json"))[-2:]
    baseline, candidate = (
        statistics.mean(
            task["acc,none"] for task in json.loads(path.read_text())["results"].values()
        )
        for path in paths
    )
    return candidate - baseline


def read_inspect_header(path):
    return json.loads(subprocess.check_output(["inspect", "log", "dump", "--header-only", path]))


def read_reported_accuracy(path):
    (score,) = read_inspect_header(path)["results"]["scores"]
    return score["metrics"]["accuracy"]["value"]


def check_suite_study(study):
    (gate,) = prereg.verdict(study).gates
    assert gate.cell.estimate == pytest.approx(compute_reported_macro_gain(study))
    assert (gate.standing, gate.provenance) == ("confirmatory", "command")


@pytest.mark.external_tools
@needs_lm_eval
def test_the_suite_page_runs_on_tiny_models(tmp_path, tiny_model):
    save_tiny_model(tmp_path / "other", layers=1, seed=1)
    (tmp_path / "tiny").symlink_to(tiny_model)
    replacements = {BASELINE: "../tiny", CANDIDATE: "../other", ">>> gate.verdict\n'pass'\n": ""}
    run_examples("suites.md", tmp_path, replacements)
    check_suite_study(tmp_path / "study")


@pytest.mark.slow
@needs_lm_eval
def test_the_suite_page_runs_on_real_models(tmp_path):
    run_examples("suites.md", tmp_path)
    check_suite_study(tmp_path / "study")


@pytest.mark.slow
@needs_lm_eval
def test_the_lm_eval_template_runs_a_pilot_and_then_the_held_out_items(tmp_path):
    prereg.init(tmp_path, template="lm-eval")
    plan = read_document(tmp_path).values
    plan["runs"]["suite"]["items"]["pilot"] = 0.05
    studies.write_plan(tmp_path, plan)
    (pilot,) = prereg.pilot(tmp_path).attempts
    prereg.lock(tmp_path)
    (attempt,) = prereg.run(tmp_path).attempts
    assert (pilot.rows, attempt.rows) == (12, 228)
    check_suite_study(tmp_path)


@pytest.mark.slow
@needs_inspect
def test_the_inspect_template_runs_on_real_models(tmp_path):
    prereg.init(tmp_path, template="inspect")
    verdict = prereg.verdict(studies.lock_and_run_study(tmp_path))
    assert (verdict.gates[0].standing, verdict.gates[0].cell.n) == ("confirmatory", 120)
    # The reader refuses a log whose rows do not average to the accuracy that Inspect reports.
    assert all(cell.estimate > 0.3 for cell in verdict.cells if cell.family == "accuracy")


def save_tiny_models(directory):
    for seed, name in enumerate("ab"):
        save_tiny_model(directory / name, layers=1, seed=seed)


@pytest.mark.external_tools
@needs_inspect
def test_the_inspect_template_runs_on_tiny_models(tmp_path):
    save_tiny_models(tmp_path)
    study = tmp_path / "study"
    prereg.init(study, template="inspect")
    plan = (study / "prereg.yaml").read_text()
    for size, name in (("135M", "a"), ("360M", "b")):
        plan = plan.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", f"../{name}")
    (study / "prereg.yaml").write_text(plan)
    verdict = prereg.verdict(studies.lock_and_run_study(study))
    (gate,) = verdict.gates
    assert (gate.standing, gate.provenance, gate.cell.n) == ("confirmatory", "command", 120)
    expected = [read_reported_accuracy(path) for path in sorted(study.glob("outputs/**/*.eval"))]
    estimates = [cell.estimate for cell in verdict.cells if cell.family == "accuracy"]
    assert estimates == pytest.approx(expected)


@pytest.mark.external_tools
@needs_inspect
def test_the_inspect_listing_of_the_suite_page_drafts_a_command_that_runs(tmp_path, monkeypatch):
    save_tiny_models(tmp_path)
    prereg.init(tmp_path / "example", template="inspect")
    monkeypatch.chdir(tmp_path / "example")
    (listing,) = re.findall(r"^inspect eval .*", (DOCS / "suites.md").read_text(), re.MULTILINE)
    options = "--limit 30 --max-tokens 2 --top-p 0.5 --epochs 2 --epochs-reducer max"
    subprocess.run(f"{listing} {options} --model-role grader=none/none".split(), check=True)
    study = tmp_path / "study"
    prereg.init(study, from_file="listing", models=["hf/../a", "hf/../b"])
    (gate,) = prereg.verdict(studies.lock_and_run_study(study)).gates
    assert (gate.standing, gate.cell.n, gate.cell.clusters) == ("confirmatory", 30, 10)
    assert len(prereg.rows(study)) == 30 * 2 * 2
    header = read_inspect_header(min(study.glob("outputs/**/*.eval")))
    assert [step["solver"] for step in header["plan"]["steps"]] == ["generate"]
    assert header["plan"]["config"] == {"max_tokens": 2, "top_p": 0.5}
    assert header["eval"]["model_roles"]["grader"]["model"] == "none/none"


def test_the_command_page_runs(tmp_path):
    run_examples("command-runs.md", tmp_path)
    # UTF-16 takes two bytes for each ASCII character, and two for its byte-order mark.
    sizes = prereg.rows(tmp_path).pivot(index="item", columns="codec", values="size")
    assert (sizes["utf-16"] == 2 * sizes["utf-8"] + 2).mean() > 0.9
