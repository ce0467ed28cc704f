"""Convert text to one model's token ids, identically on every date and machine."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

lazy import transformers

from harness.errors import InputError
from harness.models.chat_template import ChatTemplate
from harness.models.checkpoint_files import PROCESSOR_TEMPLATE, read_json_object
from harness.models.verbosity import silence_transformers
from harness.spec.requests import Ids

type PromptAndAnswers = tuple[Ids, tuple[Ids, ...]]

MAX_CACHED_PROMPTS = 16_384


class Prompter:
    """The tokenizer and dimensions of the model in `directory`.

    With `chat`, each prompt is a user turn of the chat template, which sees the date `today` and
    the variables `template_options`. `is_legacy` selects the prompts of tasks version 1.

    Raises:
        InputError: if the tokenizer, the config or the chat template cannot be loaded.
    """

    def __init__(
        self,
        directory: Path,
        chat: bool,
        today: date,
        template_options: Mapping[str, Any] | None = None,
        is_legacy: bool = False,
    ) -> None:
        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        try:
            with silence_transformers():
                self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                    directory, **options
                )
                config = transformers.AutoConfig.from_pretrained(directory, **options)
            source = _read_template_source(self.tokenizer, directory) if chat else None
        except Exception as error:  # tokenizers raises the bare Exception for a malformed file.
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{directory} has no usable tokenizer and config: {cause}") from None
        self.config: Any = config.get_text_config()
        self.directory, self.chat, self._is_legacy = directory, chat, is_legacy
        self.template = (
            ChatTemplate(self.tokenizer, source, today, template_options or {}) if source else None
        )
        self.layers: int = self.config.num_hidden_layers
        self.width: int = self.config.hidden_size
        self.vocabulary_size: int = self.config.vocab_size
        self.max_length: int | None = getattr(self.config, "max_position_embeddings", None)
        self._encode_cached = lru_cache(maxsize=MAX_CACHED_PROMPTS)(self._encode_with_answers)

    @cached_property
    def stop_tokens(self) -> Ids:
        """Return the end-of-sequence token, then any other that ends the model's turn."""
        sources = [
            self.tokenizer.eos_token_id,
            getattr(self.config, "eos_token_id", None),
            read_json_object(self.directory / "generation_config.json").get("eos_token_id"),
        ]
        tokens = (token for ids in sources for token in (ids if isinstance(ids, list) else [ids]))
        return tuple(dict.fromkeys(token for token in tokens if token is not None))

    @property
    def labels(self) -> list[str]:
        """Return a classifier's class names in lower case, in the order of its outputs."""
        return [label.lower() for _, label in sorted(self.config.id2label.items())]

    def select_layers(self, layers: Sequence[int] | None) -> Ids:
        """Return `layers` in ascending order, or all layers if it is empty.

        Raises:
            InputError: if the model lacks one of `layers`.
        """
        for layer in layers or ():
            if not 0 <= layer < self.layers:
                raise InputError(f"the model has no layer {layer}, only 0 to {self.layers - 1}.")
        return tuple(sorted(layers or range(self.layers)))

    def prompt(self, text: str, system: str | None = None) -> Ids:
        """Return the ids from which the model generates a reply to `text`, after `system`."""
        return self._encode_cached(text, (), system, None)[0]

    def with_answers(
        self,
        text: str,
        answers: Sequence[str],
        system: str | None = None,
        *,
        separator: str | None = None,
    ) -> PromptAndAnswers:
        """Return the ids that precede an answer to `text`, and the ids of each of `answers`.

        An answer has the tokens that it has in the joined text, and they include `separator`.
        By default that is a space, unless a chat template applies or white space is there already.

        Raises:
            InputError: if the prompt is empty, or a token spans the prompt and an answer.
        """
        if isinstance(answers, str):
            raise InputError(
                f"`answers` is the string {answers!r:.40}, expected a list of strings."
            )
        return self._encode_cached(text, tuple(answers), system, separator)

    def encode(self, text: str, pair: str | None = None, *, special: bool = False) -> Ids:
        """Return the ids of `text` and `pair`. `special` adds the tokens around a whole input."""
        encoding = self.tokenizer(text, pair, add_special_tokens=special, verbose=False)
        return tuple(encoding["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, special tokens included."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _encode_with_answers(
        self, text: str, answers: tuple[str, ...], system: str | None, separator: str | None
    ) -> PromptAndAnswers:
        prefix = self._render(text, system, bool(answers))
        joined_ids = [
            self._encode_input(prefix + self._choose_separator(prefix, answer, separator) + answer)
            for answer in answers
        ]
        for prompt in self._list_prompt_candidates(prefix, bool(answers)):
            if not prompt:
                raise InputError("the prompt is empty, expected at least one token.")
            invalid_answers = [
                answer
                for answer, ids in zip(answers, joined_ids, strict=True)
                if ids[: len(prompt)] != prompt or len(ids) == len(prompt)
            ]
            if not invalid_answers:
                return prompt, tuple(ids[len(prompt) :] for ids in joined_ids)
        raise InputError(
            f"the prompt's tokens change when {invalid_answers[0][:40]!r} follows it, or that "
            "answer has no token. End the prompt at a word boundary, such as a colon."
        )

    def _render(self, text: str, system: str | None, has_answers: bool) -> str:
        if self.template is None:
            return f"{system}\n\n{text}" if system else text
        if has_answers and not self._is_legacy:
            return self.template.render_answer_prefix(text, system)
        return self.template.render_generation_prompt(text, system)

    def _choose_separator(self, prefix: str, answer: str, separator: str | None) -> str:
        if separator is not None:
            return separator
        has_space = prefix[-1:].isspace() or (answer[:1].isspace() and not self._is_legacy)
        return "" if self.chat or has_space else " "

    def _list_prompt_candidates(self, prefix: str, has_answers: bool) -> list[Ids]:
        """Return the tokenizations of `prefix` that answers may follow, the preferred one first."""
        if self._is_legacy:
            return [self._encode_input(prefix.rstrip(" "))]
        if not has_answers:
            return [self._encode_input(prefix)]
        # Most tokenizers merge a trailing space into the answer's first token. Where they do not,
        # the space that a chat template writes belongs to the prompt.
        texts = [prefix, prefix.rstrip(" ")] if self.chat else [prefix.rstrip(" ")]
        candidates = [self._encode_input(text) for text in dict.fromkeys(texts)]
        if prefix.endswith("\n"):
            # GPT-2's pattern makes "\n\n" one token at the end of a text, and two before a word.
            candidates.append(self._encode_input(prefix + "a")[:-1])
        return candidates

    def _encode_input(self, text: str) -> Ids:
        # A chat template writes its own special tokens.
        ids = self.encode(text, special=not self.chat)
        return ids if self.chat or self._is_legacy else ids[: len(ids) - self._suffix_length]

    @cached_property
    def _suffix_length(self) -> int:
        """Return how many special tokens end a whole input. A prompt continues, so it has none."""
        mask = self.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return int(mask[::-1].index(0)) if 0 in mask else 0


def _read_template_source(tokenizer: Any, directory: Path) -> str:
    """Return the tokenizer's chat template, or else that of a multimodal model's processor."""
    processor_source = read_json_object(directory / PROCESSOR_TEMPLATE).get("chat_template")
    if tokenizer.chat_template is None and processor_source:
        return str(processor_source)
    return str(tokenizer.get_chat_template())
