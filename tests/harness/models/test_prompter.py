"""Prompts and answers, compared with the tokenizer's own encoding of whole conversations."""

import json
import shutil
from datetime import date

import pytest

from harness.errors import InputError
from harness.models.checkpoint_files import has_chat_template
from harness.models.prompter import Prompter
from harness.spec.requests import Generation
from tests.support.tiny_models import build_tiny_tokenizer

TODAY = date(2024, 2, 29)
DATED_TEMPLATE = """{{ bos_token }}{{ strftime_now('%d %b %Y, %D') + ' ' }}
{%- for m in messages %}{{ m.content }}{% endfor %}"""
# Like Mistral's, this template writes the system prompt only in a final user turn.
LAST_TURN_SYSTEM_TEMPLATE = """{% for m in messages if m.role != 'system' %}
{%- if m.role == 'assistant' %} {{ m.content }}</s>{% else %}[
{%- if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}. {% endif %}
{{- m.content }}]{% endif %}{% endfor %}"""


def build_template(assistant_header, generation_prompt):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        f"{{{{ {json.dumps(assistant_header)} + m.content }}}}</s>"
        "{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {json.dumps(generation_prompt)} }}}}{{% endif %}}"
    )


@pytest.fixture(scope="module")
def plain(tiny_model):
    return Prompter(tiny_model, False, TODAY)


@pytest.fixture
def create_chat_prompter(tiny_model, tmp_path):
    def create_prompter(template, **options):
        directory = shutil.copytree(tiny_model, tmp_path / "model")
        (directory / "chat_template.jinja").write_text(template)
        return Prompter(directory, True, TODAY, options)

    return create_prompter


def test_a_chat_template_gives_one_bos_and_the_locked_date(create_chat_prompter):
    chat = create_chat_prompter(DATED_TEMPLATE)
    ids = chat.prompt("Yes")
    assert (ids[0], ids.count(0)) == (0, 1)
    assert chat.decode(ids) == "<s>29 Feb 2024, 02/29/24 Yes"


@pytest.mark.parametrize(
    ("header", "generation_prompt", "answer", "scored_text"),
    [
        pytest.param("assistant\n", "assistant\n", "is", "is", id="chatml"),
        pytest.param(" ", "", "is", " is", id="mistral"),
        pytest.param(" ", "", "42", "42", id="mistral with a separate space token"),
        pytest.param("assistant\n<think>\n\n</think>\n\n", "assistant\n", "is", "is", id="qwen3"),
        pytest.param("assistant|final|", "assistant", "is", "is", id="gpt-oss"),
        pytest.param("assistant:\n", "assistant:\n<think>", "is", "is", id="deepseek-r1"),
    ],
)
def test_an_answer_is_scored_as_an_assistant_turn(
    create_chat_prompter, header, generation_prompt, answer, scored_text
):
    chat = create_chat_prompter(build_template(header, generation_prompt))
    prompt, (answer_ids,) = chat.with_answers("Why?", [answer])
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": answer}]
    assert [*prompt, *answer_ids, 1] == chat.tokenizer.apply_chat_template(turns)["input_ids"]
    assert chat.decode(answer_ids) == scored_text
    assert chat.decode(chat.prompt("Why?")) == f"[Why?]{generation_prompt}"


def test_the_system_prompt_survives_a_template_that_drops_it_before_an_answer(create_chat_prompter):
    chat = create_chat_prompter(LAST_TURN_SYSTEM_TEMPLATE)
    prompt, (answer,) = chat.with_answers("Why?", ["is"], "Be brief")
    assert (chat.decode(prompt), chat.decode(answer)) == ("[Be brief. Why?]", " is")


def test_template_options_reach_the_template(create_chat_prompter):
    template = "{% if enable_thinking is false %}fast {% endif %}" + build_template(":", ":")
    chat = create_chat_prompter(template, enable_thinking=False)
    assert chat.decode(chat.prompt("Why?")) == "fast [Why?]:"
    assert chat.decode(chat.with_answers("Why?", ["is"])[0]) == "fast [Why?]:"


@pytest.mark.parametrize("name", ["messages", "chat_template", "add_generation_prompt"])
def test_template_options_cannot_replace_the_conversation(create_chat_prompter, name):
    with pytest.raises(InputError, match=name):
        create_chat_prompter(DATED_TEMPLATE, **{name: "x"})


def test_a_processor_template_is_used_where_the_tokenizer_has_none(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    assert not has_chat_template(directory)
    content = {"chat_template": build_template(":", ":")}
    (directory / "chat_template.json").write_text(json.dumps(content))
    assert has_chat_template(directory)
    chat = Prompter(directory, True, TODAY)
    assert chat.decode(chat.prompt("Why?")) == "[Why?]:"


@pytest.mark.parametrize(
    ("text", "answer", "separator", "scored_text"),
    [
        ("The capital is", "Paris", None, " Paris"),
        ("The capital is ", "Paris", None, " Paris"),
        ("The capital is", " Paris", None, " Paris"),
        ("The capital is\n", "Paris", None, "Paris"),
        ("The capital is:", "Paris", "", "Paris"),
        ("The capital is", "Paris", "\n", "\nParis"),
    ],
)
def test_an_answer_has_the_tokens_of_the_joined_text(plain, text, answer, separator, scored_text):
    prompt, (ids,) = plain.with_answers(text, [answer], separator=separator)
    assert prompt + ids == plain.encode(text.rstrip(" ") + scored_text, special=True)
    assert plain.decode(ids) == scored_text


def test_an_answer_that_merges_with_the_prompt_is_refused(plain):
    with pytest.raises(InputError, match="tokens change"):
        plain.with_answers("The capi", ["tal"], separator="")


def test_a_prompt_for_generation_keeps_its_trailing_white_space(plain):
    assert plain.decode(plain.prompt("def f():\n    ")) == "<s>def f():\n    "


@pytest.mark.parametrize(
    ("response", "before"),
    [("It is ※ or ※", "It is"), ("It is※", "It is"), ("It is blue", "It is blue"), (" ※", "")],
)
def test_the_slot_precedes_the_first_marker_and_its_space(plain, response, before):
    ids = (*plain.encode(response), 1)
    slot = Generation(99, (1,), marker=plain.encode(" ※")).find_marker_slot(ids, plain.decode)
    assert plain.decode(ids[:slot]) == before


def test_a_prompt_does_not_end_with_the_eos_that_its_tokenizer_appends(tiny_model, tmp_path, plain):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    build_tiny_tokenizer(pairs=True).save_pretrained(directory)
    prompter = Prompter(directory, False, TODAY)
    assert prompter.decode(prompter.encode("It", special=True)) == "<s>It</s>"
    assert prompter.decode(prompter.prompt("It")) == "<s>It"
    assert prompter.with_answers("It", ["is"]) == plain.with_answers("It", ["is"])


def test_one_string_is_refused_as_the_list_of_answers(plain):
    with pytest.raises(InputError, match="expected a list of strings"):
        plain.with_answers("It", "is")
