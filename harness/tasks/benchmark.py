"""Multiple choice and generated answers, scored as lm-evaluation-harness scores them."""

import operator
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, ClassVar

import numpy as np
import regex
from numpy.typing import NDArray

from harness.errors import InputError
from harness.spec.items import Item, Table
from harness.spec.layout import Grid
from harness.spec.models import MAIN
from harness.spec.requests import Generation, Reading, Request
from harness.spec.rng import derive_key
from harness.spec.rows import Row
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.task import Stage, Task
from harness.task_api.templates import fill_from_item, list_slots

# In seconds. A pattern comes from an untrusted record, and some take exponential time.
PATTERN_TIMEOUT = 1.0

# Digits with a leading zero, such as a postal code, are text.
_NUMBER = regex.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")

_SYSTEM = schemas.define_object(
    {"model": schemas.NAME, "adapter": schemas.NAME, "system": schemas.TEXT}
)
_FILTER = schemas.define_object(
    {
        "pattern": schemas.TEXT,
        "take": {"enum": ["first", "last"], "default": "first"},
        "ignore_case": {"type": "boolean", "default": False},
    }
)


class Benchmark(Task):
    """Scores each item under every entry of `compare`."""

    schema: ClassVar[Mapping[str, Any]] = {
        "prompt": schemas.define_text("Question: {question}\nAnswer:"),
        "choices": schemas.define_list(schemas.TEXT) | {"type": ["string", "array"]},
        "answer_is": {"enum": ["text", "index", "letter"], "default": "text"},
        "choice_separator": {"type": "string"},
        "compare": {"type": "object", "additionalProperties": _SYSTEM, "default": {}},
        "max_tokens": schemas.define_count(256),
        "until": schemas.define_list(schemas.TEXT, ["\n\n"]),
        "filters": {"type": "object", "additionalProperties": _FILTER, "default": {}},
        "temperature": {"type": "number", "minimum": 0, "maximum": 100},
        "top_p": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        "samples": schemas.define_count(),
    }

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        super().__init__(settings, tables)
        self.systems, self.filters = settings["compare"] or {MAIN: {}}, settings["filters"]
        self.filters = self.filters or {"none": {"take": "first", "ignore_case": False}}
        choices = settings.get("choices", [])
        self.choices = [choices] if isinstance(choices, str) else choices
        self._validate_settings()
        self.fields = tuple(
            dict.fromkeys([*list_slots(settings["prompt"]), *self.choices, "answer"])
        )
        systems = self.systems.values()
        self.models = {system.get("model", MAIN): "causal" for system in systems}
        self.adapters = tuple(system["adapter"] for system in systems if "adapter" in system)

    def list_templates(self) -> Sequence[str]:
        return [self.settings["prompt"]]

    def stages(self) -> Sequence[Stage]:
        create_stage = partial(Stage, name="answers", requests=self._build_requests)
        if self.choices:
            return [
                create_stage(
                    grid=Grid.crossing(model=[*self.systems]),
                    measures=("correct", "correct_normalised", "log_prob"),
                    measure=self._measure_choice,
                )
            ]
        samples = {"sample": range(self.settings["samples"])} if "samples" in self.settings else {}
        filter_count = len(self.filters)
        return [
            create_stage(
                grid=Grid.crossing(model=[*self.systems], filter=[*self.filters], **samples),
                measures=("correct", "truncated"),
                measure=self._measure_match,
                work=(1 / filter_count, self.settings["max_tokens"] / 2 / filter_count),
            )
        ]

    def _validate_settings(self) -> None:
        settings = self.settings
        generation_keys = ("filters", "temperature", "top_p", "samples")
        if self.choices and (key := next(filter(settings.get, generation_keys), None)):
            raise InputError(f"`{key}` applies to generated answers. Remove it, or `choices`.")
        if "choice_separator" in settings and not self.choices:
            raise InputError("`choice_separator` applies to choices. Remove it, or add `choices`.")
        for key in ("top_p", "samples"):
            if settings.get(key, 1) != 1 and not settings.get("temperature"):
                raise InputError(
                    f"`{key}` is {settings[key]}, and decoding is greedy. Set `temperature` above "
                    f"0, or remove `{key}`."
                )
        if any("adapter" in s and s.get("model", MAIN) != MAIN for s in self.systems.values()):
            raise InputError("adapters belong to `model`. Give another model's a run of their own.")
        for name, rule in self.filters.items():
            try:
                regex.compile(rule.get("pattern", ""))
            except regex.error as error:
                raise InputError(
                    f'the pattern of the filter "{name}" is invalid: {error}.'
                ) from None

    def _build_requests(self, row: Row, context: Context) -> list[Request]:
        system = self.systems[row["model"]]
        model = system.get("model", MAIN)
        prompter, text = context.prompter(model), fill_from_item(self.settings["prompt"], row.item)
        create_request = partial(Request, adapter=system.get("adapter"), model=model)
        if self.choices:
            prompt, answers = prompter.with_answers(
                text,
                self._get_choices(row.item)[0],
                system.get("system"),
                separator=self.settings.get("choice_separator"),
            )
            return [create_request(prompt, score=answers)]
        row.item.texts("answer")  # A missing answer must fail before the attempt starts.
        temperature = self.settings.get("temperature", 0)
        # Filters share a seed, so that they all read the same response.
        key = derive_key(context.seed, "sample", row["model"], row.item.id, row.at.get("sample", 0))
        generation = Generation(
            self.settings["max_tokens"],
            prompter.stop_tokens,
            tuple(self.settings["until"]),
            temperature=temperature,
            top_p=self.settings.get("top_p", 1),
            seed=int.from_bytes(key[:6]) if temperature else 0,
        )
        return [create_request(prompter.prompt(text, system.get("system")), generate=generation)]

    def _get_choices(self, item: Item) -> tuple[list[str], int]:
        """Return the choices of `item`, and the index of the correct one."""
        choices = [text for column in self.choices for text in item.texts(column)]
        if len(choices) < 2:
            raise item.error("it has one choice. Name a column of lists, or several columns.")
        names = {
            "text": choices,
            "index": [str(index) for index in range(len(choices))],
            "letter": [chr(ord("A") + index) for index in range(len(choices))],
        }[self.settings["answer_is"]]
        answer = item.text("answer")
        indices = [index for index, name in enumerate(names) if name == answer]
        indices = indices or [index for index, name in enumerate(names) if _is_equal(name, answer)]
        if len(indices) != 1:
            raise item.error(
                f'the answer "{answer}" must be exactly one of {names}. `answer_is` says whether '
                "answers are text, an index from 0, or a letter."
            )
        return choices, indices[0]

    def _measure_choice(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        choices, answer_index = self._get_choices(row.item)
        log_probs = np.array([tokens.log_prob for tokens in readings[0].sequences])
        is_incorrect = np.array([choice != choices[answer_index] for choice in choices])

        def is_answer_best(scores: NDArray[np.float64]) -> bool:
            if row.item.is_legacy:
                return int(scores.argmax()) == answer_index
            # A tie with an incorrect choice is not correct, whichever is listed first.
            return bool((scores[answer_index] > scores[is_incorrect]).all())

        return {
            "correct": is_answer_best(log_probs),
            "correct_normalised": is_answer_best(log_probs / [*map(len, choices)]),
            "log_prob": log_probs[answer_index],
        }

    def _measure_match(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        response, rule = readings[0].sequences[0], self.filters[row["filter"]]
        text = response.text or ""
        for stop_text in self.settings["until"]:
            text = text.partition(stop_text)[0]
        if "pattern" in rule:
            text = _extract_answer(text, rule["pattern"], rule["take"])
        fold_case = str.casefold if rule["ignore_case"] else str
        is_equal = operator.eq if row.item.is_legacy else _is_equal
        answers = map(fold_case, row.item.texts("answer"))
        correct = any(is_equal(fold_case(text.strip()), answer) for answer in answers)
        return {"correct": correct, "truncated": response.stop == "length"}


def _is_equal(a: str, b: str) -> bool:
    """Return whether `a` and `b` are the same number, or the same text but for outer spaces."""
    a, b = a.strip(), b.strip()
    return a == b or bool(
        _NUMBER.fullmatch(a) and _NUMBER.fullmatch(b) and Decimal(a) == Decimal(b)
    )


def _extract_answer(text: str, pattern: str, take: str) -> str:
    """Return the first non-empty group of the `take` match of `pattern`, or the whole match."""
    try:
        matches = list(regex.finditer(pattern, text, timeout=PATTERN_TIMEOUT))
    except TimeoutError:
        raise InputError(f"The pattern {pattern!r} takes too long. Simplify it.") from None
    if not matches:
        return ""
    match = matches[0 if take == "first" else -1]
    return str(next(filter(None, match.groups()), "") if match.groups() else match[0])
