"""Small studies for tests: plans as dictionaries, and the commands as a user calls them."""

import csv
import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import prereg
from prereg.plan.document import read_document

SHARED = Path(__file__).parents[3] / "shared" / "data"
REQUIRE = ["estimate > 0", "ci_low > 0", "p_adjusted < 0.05"]


def get_shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip(f"the public test data {name} is not beside the checkout")
    return SHARED / name


def write_plan(study, plan):
    Path(study).mkdir(parents=True, exist_ok=True)
    Path(study, "prereg.yaml").write_text(json.dumps(plan, indent=1))
    return plan


def write_csv(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def write_compare_study(study, clusters=12, size=4, **items):
    """Does model b beat model a? Returns the plan, to change and write again."""
    rows = [
        {"item": f"q{n}", "topic": f"t{n // size}", "text": f"What follows {n}?"}
        for n in range(clusters * size)
    ]
    write_csv(Path(study, "items.csv"), rows)
    run = {
        "task": "import",
        "items": {"path": "items.csv", "id": "item", "cluster": "topic", **items},
        "factors": {"model": ["a", "b"]},
        "measures": ["score"],
    }
    test = {"name": "gain", "measure": "score", "where": {"model": "b"}, "minus": {"model": "a"}}
    plan = {
        "prereg": 1,
        "seed": 1,
        "runs": {"eval": run},
        "families": {"primary": {"run": "eval", "resamples": 2000, "tests": [test]}},
        "gates": {"b_wins": {"families": ["primary"], "require": list(REQUIRE)}},
    }
    return write_plan(study, plan)


def generate_compare_rows(gain, items=range(48), seed=0):
    noise = np.random.default_rng(seed)
    return [
        {"item": f"q{n}", "model": model, "score": noise.normal() + gain * (model == "b")}
        for n in items
        for model in "ab"
    ]


def write_steering_study(study, model, items=36, **settings):
    """The first items of the steering template, three to a cluster, on a model directory."""
    lines = files("prereg").joinpath("templates/data/conflicts.jsonl").read_text().splitlines()
    Path(study).mkdir(parents=True, exist_ok=True)
    Path(study, "conflicts.jsonl").write_text("\n".join(lines[:items]) + "\n")
    run = {
        "task": "steering",
        "model": {"name": str(model)},
        "items": {"path": "conflicts.jsonl", "cluster": "relation"},
        "eligible": "all",
        "fit": {"share": 0.25},
        "blocks": ["middle", "late"],
        "doses": [-1, 1],
        "arms": {"pc1": 1, "isotropic": 2},
        **settings,
    }
    test = {
        "name": "advantage",
        "measure": "aligned_effect",
        "for_each": ["block", "dose"],
        "where": {"arm": "pc1"},
        "minus": {"arm": "isotropic"},
        "average_over": ["replica", "seed"],
    }
    plan = {
        "prereg": 1,
        "seed": 1,
        "runs": {"control": run},
        "families": {"controls": {"run": "control", "resamples": 2000, "tests": [test]}},
        "gates": {"steers": {"families": ["controls"], "require": ["ci_low > 0"]}},
    }
    return write_plan(study, plan)


def run_command(*words, cwd=None, **options):
    """`prereg ...` or `verify-ledger ...` in a fresh process."""
    program = Path(sys.executable).with_name(words[0])
    arguments = [program, *map(str, words[1:])]
    return subprocess.run(arguments, cwd=cwd, capture_output=True, text=True, **options)


def read_snapshot(directory):
    """Every file's bytes, dotfiles aside."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    named = ((path.relative_to(directory).as_posix(), path) for path in paths)
    return {name: path.read_bytes() for name, path in named if "/." not in f"/{name}"}


def write_template_study(study, template, models, items=None, edit=None):
    """A template on local models, which `models` gives by a word of each hub name.

    `items` cuts its items files short, and `edit` changes its plan in place.
    """
    prereg.init(study, template=template)
    plan = read_document(Path(study)).values
    for run in plan["runs"].values():
        for model in [run["model"], *run.get("models", {}).values()] if "model" in run else ():
            model["name"] = str(next(v for word, v in models.items() if word in model["name"]))
        path = Path(study, run["items"]["path"])
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:items]))
    if edit:
        edit(plan)
    return write_plan(study, plan)


def write_single_run_plan(study, run, measure, **test):
    """A plan whose only purpose is to have this run, named "run"."""
    family = {
        "run": "run",
        "resamples": 200,
        "tests": [{"name": "any", "measure": measure, **test}],
    }
    return write_plan(study, {"prereg": 1, "runs": {"run": run}, "families": {"any": family}})


def lock_and_run_study(study):
    prereg.lock(study)
    prereg.run(study)
    return Path(study)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def load_fit(study, stage, attempt="001-*"):
    (path,) = Path(study).glob(f"record/attempts/{attempt}/{stage}/fit.safetensors")
    return load_file(path)


def get_gate_verdicts(study):
    return {(g.name, *g.at.values()): g.verdict for g in prereg.verdict(study).gates}
