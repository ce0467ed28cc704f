"""Honest 16-bit records of every small template pass replay, on random stand-in models."""

import random

import pytest

from benchmarks.replay_audits import SimulatedAudits
from tests.support import studies
from tests.support.tiny_models import save_model_of_few_words

AUDIT_COUNT = 100
TRAINING = {"rank": 4, "positives": 8, "negatives": 4, "learning_rate": 0.02, "batch": 4}
# The words that a stand-in may generate, where a template has to parse its responses.
WORDS = {
    "choice": (" is", " of", " the", "</s>"),
    "long-form": (" is", " the", " of", " capital", " The", ".", "</s>"),
}
TEMPLATES = ("benchmark", "demo", "exposure", "leakage", "screen", "steering", "transfer", *WORDS)


def run_template(directory, template, models, dtype):
    """Run `template` in `dtype`, with its layers and lengths reduced to suit the stand-ins."""

    def edit_plan(plan):
        for run in (run for run in plan["runs"].values() if "model" in run):
            for model in (run["model"], *run.get("models", {}).values()):
                model["dtype"] = dtype
            run["chat"] = False
            if run["task"] not in ("benchmark", "exposure", "leakage"):
                run["eligible"] = "all"
            if "layers" in run:
                run["layers"] = [2, 5]
            if "max_tokens" in run:
                run["max_tokens"] = 24
            if "train" in run:
                run |= {"train": run["train"] | TRAINING, "max_tokens": 6}
            if "permutations" in run:
                run |= {"permutations": 1, "fit": {"folds": 2}, "prompts": run["prompts"][:2]}
            if run["task"] == "choice":
                run |= {"spare_tokens": 1, "ablations": 4}
        if "layers" in plan["runs"]:
            plan["runs"]["layers"]["blocks"] = {"last": [4, 5]}
            plan["families"]["leave_one_out"]["tests"][0]["minus"] = {"left_out": [4, 5]}

    if words := WORDS.get(template):
        model = save_model_of_few_words(directory / "model", models["135M"], *words)
        models = models | {"135M": model}
    study = directory / "study"
    studies.write_template_study(study, template, models, edit=edit_plan)
    if template == "choice":
        items = studies.read_lines(study / "conflicts.jsonl")
        answers = {"parametric": "is", "contextual": "of"}
        studies.write_lines(study / "conflicts.jsonl", [item | answers for item in items])
    return studies.lock_and_run_study(study)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_at_most_one_honest_audit_in_100_fails(tmp_path, tiny_models, template, dtype):
    audits = SimulatedAudits(run_template(tmp_path, template, tiny_models, dtype), {})
    rng = random.Random(0)
    failures = [audits.audit(200, rng) for _ in range(AUDIT_COUNT)]
    print(f"{template} {dtype}: {AUDIT_COUNT - failures.count(None)} of {AUDIT_COUNT} failed")
    assert failures.count(None) >= AUDIT_COUNT - 1
    assert audits.audit(None, rng) is None
