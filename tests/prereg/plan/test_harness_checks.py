"""`check` shows a prompt, and `lock` refuses first what `run` would refuse."""

import shutil

import pytest
import torch

import prereg
from prereg.cli.render import render_check
from tests.support import studies
from tests.support.checkpoints import omit_keys, rewrite_weights
from tests.support.tiny_models import save_tiny_adapter

CHAT_TEMPLATE = """{% for m in messages %}{{ m.role }}:
{% if m.role == 'assistant' and not skip_thinking %}<think></think>{% endif %}{{ m.content }}
{% endfor %}"""
CUSTOM_TASK = """
import numpy as np
import prereg

class Custom(prereg.Task):
    def stages(self):
        return [prereg.Stage(name="rows", measures=("log_prob",), requests=lambda *_: REQUESTS)]
"""


def write_study(study, model, last_item=None, **settings):
    items = [
        {
            "id": n,
            "question": f"Item {n}?",
            "options": ["is", "the sea"],
            "answer": "is",
            "A (b)": 1,
        }
        for n in range(4)
    ]
    items[-1] |= last_item or {}
    studies.write_lines(study / "items.jsonl", items)
    run = {"model": {"name": str(model)}, "items": {"path": "items.jsonl"}}
    if "task" not in settings:
        run |= {"task": "benchmark", "choices": "options"}
    studies.write_single_run_plan(study, run | settings, "log_prob")


def assert_lock_refuses(study, message):
    with pytest.raises(prereg.InputError, match=message):
        prereg.lock(study)
    assert not list(study.glob("record/locks/*"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "user:\nItem 0?\nassistant:\n<think></think>"),
        ({"template_options": {"skip_thinking": True}}, "user:\nItem 0?\nassistant:\n"),
        ({"chat": False}, "<s>Item 0?"),
    ],
)
def test_check_shows_the_prompt_that_the_run_scores(tmp_path, tiny_model, settings, expected):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    write_study(tmp_path, model, prompt="{question}", **settings)
    result = prereg.check(tmp_path)
    prompt = result.runs[0].prompt
    assert prompt.text == expected
    assert ["".join(tokens).strip() for tokens in prompt.answers] == ["is", "the sea"]
    assert " ".join(map(repr, prompt.answers[1])) in "\n".join(render_check(result))
    prereg.lock(tmp_path)
    assert prereg.check(tmp_path).runs[0].prompt == prompt


@pytest.mark.parametrize(
    "braces",
    ["{Full Question}", "{options[0]}", "{ question }", "{doc.text}", "{id:3}", "{A (b)}"],
)
def test_check_refuses_braces_that_resemble_a_slot(tmp_path, braces):
    write_study(tmp_path, tmp_path / "absent", prompt="{question} " + braces)
    with pytest.raises(prereg.InputError, match="would reach the model unfilled"):
        prereg.check(tmp_path)


@pytest.mark.parametrize("braces", ["{{question}}", "{{ options | join(',') }}", "{% if id %}"])
def test_check_refuses_jinja_syntax(tmp_path, braces):
    write_study(tmp_path, tmp_path / "absent", prompt="{question} " + braces)
    with pytest.raises(prereg.InputError, match="no Jinja template"):
        prereg.check(tmp_path)


def test_literal_braces_can_enclose_a_slot(tmp_path, tiny_model):
    write_study(tmp_path, tiny_model, prompt="\\boxed{={question}} {{=a}}")
    assert prereg.check(tmp_path).runs[0].prompt.text == "<s>\\boxed{Item 0?} {{a}}"


def test_other_braces_are_text(tmp_path, tiny_model):
    write_study(tmp_path, tiny_model, prompt='{"a": {"b": 1}} \\boxed{} {1, 2} {=x y} {question}')
    expected = '<s>{"a": {"b": 1}} \\boxed{} {1, 2} {x y} Item 0?'
    assert prereg.check(tmp_path).runs[0].prompt.text == expected


@pytest.mark.parametrize(
    ("last_item", "settings", "message"),
    [
        ({"question": "Why? " * 400}, {}, 'item "3": prompt and answer take'),
        ({"options": ["is", " "]}, {}, 'item "3": "options" holds no text'),
        ({"answer": "no"}, {}, 'item "3": the answer "no"'),
        ({}, {"template_options": {"enable_thinking": False}}, "no chat template of the run reads"),
    ],
)
def test_lock_refuses_an_invalid_item_or_option(tmp_path, tiny_model, last_item, settings, message):
    write_study(tmp_path, tiny_model, last_item, **settings)
    assert_lock_refuses(tmp_path, message)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ("[prereg.Request((0, 360))]", "token ids from 0 to 360"),
        ("[prereg.Request((0,), capture=(6,))]", "no layer 6"),
        ("[prereg.Request((0,), edit=prereg.Edit((1,), np.ones((1, 8))))]", "width 8"),
        ("[prereg.Request((0,), adapter='absent')]", 'adapter "absent"'),
        ("[prereg.Request('Why?')]", "`prompt` must be a sequence of integers"),
        ("[prereg.Request((0,), score=(5, 6))]", "`score` must be a sequence of integers, got 5"),
        ("[prereg.Request((0,), score=((),))]", "continuation in `score` is empty"),
        ("[prereg.Request((0,), capture=0)]", "`capture` must be a sequence"),
        ("[prereg.Request((0,), gradient=(5, 6))]", "layers in `capture`"),
        ("[prereg.Edit((6 / 4,), np.ones((1, 32)))]", "`layers` must be a sequence of integers"),
        ("[prereg.Edit((1,), np.ones((1, 32)), 'project')]", "`scale` must be a number"),
        ("[prereg.Generation(4, ('END',))]", "`stop_tokens` must be a sequence of integers"),
        ("[prereg.Generation(4, stop_texts=('',))]", "`stop_texts` must be non-empty"),
        ("[prereg.Generation(2.5)]", "`max_tokens` must be an integer"),
        ("[prereg.Generation(4, temperature=1, seed=0.5)]", "`seed` must be an integer"),
        ("prereg.Request((0,))", "expected a list"),
    ],
)
def test_lock_refuses_an_invalid_request(tmp_path, tiny_model, requests, message):
    (tmp_path / "task.py").write_text(CUSTOM_TASK.replace("REQUESTS", requests))
    write_study(tmp_path, tiny_model, task="task.py")
    assert_lock_refuses(tmp_path, message)


@pytest.mark.parametrize(
    ("file", "transform", "message"),
    [
        ("model/model.safetensors", omit_keys("layers.1.mlp"), "lacks weights"),
        ("lora/adapter_model.safetensors", omit_keys("layers.1.mlp"), "its keys and the model's"),
        (
            "lora/adapter_model.safetensors",
            lambda weights: {key: weight[1:].clone() for key, weight in weights.items()},
            "does not load",
        ),
        (
            "lora/adapter_model.safetensors",
            lambda weights: weights | {"base_model.model.model.norm.weight": torch.ones(32)},
            "replaces weights of the base model",
        ),
    ],
)
def test_lock_refuses_inexact_weights(tmp_path, tiny_model, file, transform, message):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    save_tiny_adapter(tmp_path / "lora", model, use_dora=True)
    write_study(tmp_path, model, adapters={"lora": {"name": "./lora"}})
    valid_study = shutil.copytree(tmp_path, tmp_path / "valid")
    assert prereg.lock(valid_study).lock
    rewrite_weights(tmp_path / file, transform)
    assert_lock_refuses(tmp_path, message)
