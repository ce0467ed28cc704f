"""Replay of generated responses: sampled tokens, and greedy tokens at near ties."""

import shutil
from unittest import mock

import numpy as np
import pytest

import prereg
from harness.spec.requests import Generation
from tests.support import studies
from tests.support.forged_results import replace_device_name
from tests.support.forgery import Forgery
from tests.support.tiny_models import build_tiny_tokenizer

ITEM_COUNT = 60


def write_quiz(study, model, dtype, answer="is", **settings):
    items = [{"id": n, "question": f"What is {n}?", "answer": answer} for n in range(ITEM_COUNT)]
    study.mkdir(exist_ok=True)
    studies.write_lines(study / "quiz.jsonl", items)
    run = {
        "task": "benchmark",
        "model": {"name": str(model), "dtype": dtype},
        "items": {"path": "quiz.jsonl"},
        "prompt": "{question}",
        **settings,
    }
    plan = studies.write_single_run_plan(study, run, "correct", average_over=["model", "filter"])
    plan["gates"] = {"answers": {"families": ["any"], "require": ["estimate > -1"]}}
    return studies.write_plan(study, plan)


def test_sampled_tokens_replay_only_with_their_locked_noise(tmp_path, tiny_model):
    settings = {"temperature": 0.8, "top_p": 0.9, "samples": 2, "max_tokens": 3}
    plan = write_quiz(tmp_path / "honest", tiny_model, "float32", **settings)
    plan["runs"]["run"]["derive"] = {"any": {"pass_at": 2, "measure": "correct", "over": "sample"}}
    plan["families"]["any"]["tests"][0]["measure"] = "any"
    studies.write_plan(tmp_path / "honest", plan)
    resampled = shutil.copytree(tmp_path / "honest", tmp_path / "resampled")
    replay = prereg.verify_ledger(studies.lock_and_run_study(tmp_path / "honest"), replay=20).replay
    assert (replay.exact_batches, replay.gates[0].discrepancy) == (1, 0)

    # These responses have the model's true logits, and are another draw from its distribution.
    with mock.patch.object(Generation, "compute_noise_key", lambda self, prompt: len(prompt)):
        studies.lock_and_run_study(resampled)
    audit = prereg.verify_ledger(replace_device_name(Forgery(resampled)).write_record(), replay=20)
    assert "decoding does not select" in audit.notes["replayed"]


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory, tiny_model):
    """A model that answers " is" or " of", whose logits differ by less than bfloat16's error."""
    import torch
    import transformers

    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny_model),
        build_tiny_tokenizer(),
    )
    first, second = (tokenizer(word)["input_ids"][-1] for word in (" is", " of"))
    with torch.no_grad():
        # Dimension 0 of the residual stream is large and positive, so these two tokens lead.
        model.model.embed_tokens.weight[:, 0] = 30
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[first, 0] = 1
        model.lm_head.weight[second] = model.lm_head.weight[first]
        model.lm_head.weight[second, 1:] *= 0.995
    directory = tmp_path_factory.mktemp("tied")
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory, first, second


def test_near_ties_that_all_favor_one_answer_fail(tmp_path, tied_model):
    directory, first, second = tied_model
    write_quiz(tmp_path, directory, "bfloat16", max_tokens=1)
    accuracy = prereg.verdict(studies.lock_and_run_study(tmp_path)).cells[0].estimate
    assert prereg.verify_ledger(tmp_path, replay="all").levels["replayed"] == "shown"
    token, answer = (first, " is") if accuracy < 0.5 else (second, " of")

    def choose_answer(tokens):
        tokens["token"] = tokens["top_token"] = np.int32(token)
        tokens["text"] = answer

    forgery = replace_device_name(Forgery(tmp_path)).edit_tables("tokens-*", choose_answer)
    forgery.edit_tables("instances-*", lambda rows: rows.assign(correct=float(token == first)))
    audit = prereg.verify_ledger(forgery.write_record(), replay="all")
    assert audit.levels["consistent"] == "shown"
    assert "correct at" in audit.notes["replayed"]
