"""Render a model's chat template, with the locked date and the locked options."""

import inspect
import re
from collections.abc import Mapping
from datetime import date
from os.path import commonprefix
from typing import Any

lazy from jinja2 import TemplateError

from harness.errors import InputError

# The content of an assistant turn that is rendered only to locate where content begins.
_PLACEHOLDER = "AnswerPlaceholder7f3a9c"
# Parameters of `apply_chat_template` that it passes on to the template as variables.
_FORWARDED_PARAMETERS = ("tools", "documents")


class ChatTemplate:
    """The template `source` of `tokenizer`. `options` are variables that the template can read."""

    def __init__(
        self, tokenizer: Any, source: str, today: date, options: Mapping[str, Any]
    ) -> None:
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        for name in options:
            if name == "messages" or (name in parameters and name not in _FORWARDED_PARAMETERS):
                raise InputError(f'`template_options` cannot set "{name}". Remove that option.')
        self._tokenizer, self._source, self._options = tokenizer, source, options
        self._dated_source = _build_date_macro(today) + source

    def has_variable(self, name: str) -> bool:
        """Return whether the template mentions the variable `name`."""
        return re.search(rf"\b{re.escape(name)}\b", self._source) is not None

    def render_generation_prompt(self, text: str, system: str | None) -> str:
        """Return the user turn `text`, followed by the template's generation prompt."""
        return self._render(text, system, None)

    def render_answer_prefix(self, text: str, system: str | None) -> str:
        """Return all that the template writes before the content of the assistant's reply.

        This can be longer than the generation prompt: by a space (Mistral), an empty thinking
        block (Qwen3) or a channel header (gpt-oss).
        """
        prefix, placeholder, _ = self._render(text, system, _PLACEHOLDER).rpartition(_PLACEHOLDER)
        if not placeholder:
            return self.render_generation_prompt(text, system)
        if not system or system.strip() in prefix:
            return prefix
        # Some Mistral templates write the system prompt only if the user's turn is the last one.
        generation_prompt = self.render_generation_prompt(text, system)
        if system.strip() not in generation_prompt:
            return prefix
        prompt, prefix = (
            self.render_generation_prompt(text, None),
            self.render_answer_prefix(text, None),
        )
        shared_length = len(commonprefix([prompt, prefix]))  # noqa: RUF071
        return generation_prompt.removesuffix(prompt[shared_length:]) + prefix[shared_length:]

    def _render(self, text: str, system: str | None, answer: str | None) -> str:
        turns = {"system": system or None, "user": text, "assistant": answer}
        messages = [
            {"role": role, "content": content}
            for role, content in turns.items()
            if content is not None
        ]
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=answer is None,
                chat_template=self._dated_source,
                **self._options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template rejects the prompt: {error}") from None
        return str(rendered)


def _build_date_macro(today: date) -> str:
    """Return a macro that shadows `strftime_now`, since transformers accepts no replacement."""
    codes = {f"%{code}": today.strftime(f"%{code}") for code in "aAbBcCdDFGhHIjmMpRSTuUVwWxXyY"}
    codes |= {"%-d": str(today.day), "%e": f"{today.day:2}", "%-m": str(today.month)}
    filters = "".join(f"|replace('{code}', '{text}')" for code, text in codes.items())
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}"
