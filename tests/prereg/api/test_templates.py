from importlib.resources import files

import pytest

import prereg
from tests.support import studies

TEMPLATES = sorted(f.name[:-5] for f in (files("prereg") / "templates").iterdir() if f.is_file())
GPU_TEMPLATES = ("marker-leakage", "source-reliance")
EXTERNAL_TEMPLATES = ("compare", "inspect", "lm-eval")
LABELLED_FAMILIES = ("agreement", "corrected_shares")  # These wait for reference labels.
CPU_TEMPLATES = [name for name in TEMPLATES if name not in (*EXTERNAL_TEMPLATES, *GPU_TEMPLATES)]


def run_and_audit(study, replay):
    report = prereg.report(studies.lock_and_run_study(study), replay=replay)
    assert report.audit.levels["replayed"] == "shown", report.audit.notes
    verdict = prereg.verdict(study)
    assert all(gate.standing == "confirmatory" for gate in verdict.gates)
    assert all(cell.ran for cell in verdict.cells if cell.family not in LABELLED_FAMILIES)
    return verdict


@pytest.mark.parametrize("template", sorted(set(TEMPLATES) - {"source-reliance"}))
def test_every_template_is_a_valid_plan(tmp_path, template):
    prereg.init(tmp_path, template=template)
    assert prereg.check(tmp_path).cells


@pytest.mark.parametrize("template", ["steering", "transfer", "screen", "benchmark"])
def test_a_template_runs_on_tiny_models(tmp_path, tiny_models, template):
    def limit_to_six_layers(plan):
        for run in plan["runs"].values():
            run["chat"] = False
            if "layers" in run:
                run |= {"layers": [2, 5], "permutations": 2, "fit": {"folds": 2}}
        if "layers" in plan["runs"]:
            plan["runs"]["layers"]["blocks"] = {"last": [4, 5]}
            plan["families"]["leave_one_out"]["tests"][0]["minus"] = {"left_out": [4, 5]}
        plan["gates"] = {}

    studies.write_template_study(tmp_path, template, tiny_models, 30, limit_to_six_layers)
    assert any(cell.estimate is not None for cell in run_and_audit(tmp_path, 10).cells)


def test_the_papers_plan_reads_the_published_layouts(tmp_path):
    prereg.init(tmp_path, template="source-reliance")
    sample = studies.get_shared_path("conflicts/conflictqa_strategyqa_sample.jsonl")
    (tmp_path / "conflictqa.json").write_bytes(sample.read_bytes())
    facts = studies.read_lines(files("prereg") / "templates/data/conflicts.jsonl")
    substitutions = [
        {
            "question": fact["question"],
            "org_context": fact["congruent"],
            "org_answer": [fact["parametric"], "an alias"],
            "sub_context": fact["conflict"],
            "sub_answer": [fact["contextual"]],
        }
        for fact in facts
    ]
    studies.write_lines(tmp_path / "nqswap.jsonl", substitutions)
    labelled = [
        fact | {"text": fact["congruent"], "label": n % 2, "group": n // 2}
        for n, fact in enumerate(facts)
    ]
    for name in ("membership.jsonl", "olmo-support.jsonl"):
        studies.write_lines(tmp_path / name, labelled)
    result = prereg.check(tmp_path)
    runs = {run.name: run for run in result.runs}
    assert runs["llama_gated"].fit_items == 24
    assert not any("names no direction" in warning for warning in result.warnings)
    assert runs["llama"].rows["sweep"] == 120 * 20 * 3 * 9 * 43
    assert (runs["llama_forward"].items, runs["llama_forward"].fit_items) == (100, 0)


@pytest.mark.slow
@pytest.mark.parametrize("template", CPU_TEMPLATES)
def test_a_template_runs_on_its_real_models(tmp_path, template):
    prereg.init(tmp_path, template=template)
    verdict = run_and_audit(tmp_path, 20)
    assert template != "leakage" or verdict.confirms("implant_takes")


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "items.csv").write_text("mine")
    with pytest.raises(prereg.InputError, match="exists already"):
        prereg.init(tmp_path)
    assert studies.read_snapshot(tmp_path) == {"items.csv": b"mine"}
