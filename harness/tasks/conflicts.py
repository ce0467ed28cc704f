"""The base of the tasks on knowledge conflicts: their items, prompts and source margin.

An item has a question, the model's own (parametric) answer, another (contextual) answer, and a
passage for each: the congruent one and the conflict one.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.models.prompter import PromptAndAnswers
from harness.spec.items import Item, Table
from harness.spec.layout import ITEMS
from harness.spec.requests import Reading, Request, Vectors
from harness.spec.rng import derive_key
from harness.spec.rows import Row
from harness.spec.sweeps import compute_log_probs
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.task import Stage, Task
from harness.task_api.templates import fill_slots, list_slots, remove_slot_line, require_slots

FIELDS = ("question", "parametric", "contextual", "congruent", "conflict")
TEXTS = (*FIELDS, "paraphrase")
CANDIDATES = ("first", "second")


class Conflicts(Task):
    """A task whose items have a parametric and a contextual answer."""

    schema: ClassVar[Mapping[str, Any]] = {
        "prompt": schemas.define_text("Context: {passage}\nQuestion: {question}\nAnswer:"),
        "texts": schemas.define_object(dict.fromkeys(TEXTS, schemas.TEXT), {}),
        "eligible": {"enum": ["no_context_parametric", "all"], "default": "no_context_parametric"},
        "fit": schemas.define_fit(0.4),
    }

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        super().__init__(settings, tables)
        self.prompt, self.templates = settings["prompt"], settings["texts"]
        self.bare_prompt = remove_slot_line(self.prompt, "passage")
        candidate_slots = CANDIDATES if set(CANDIDATES) & set(list_slots(self.prompt)) else ()
        require_slots("prompt", self.prompt, ["passage", "question", *candidate_slots])
        if "question" not in list_slots(self.bare_prompt):
            raise InputError("prompt must have {passage} and {question} on different lines.")
        self.fields = tuple(name for name in tables[ITEMS].fields if name in TEXTS)
        self.require_texts(*FIELDS)
        self.screen = "eligible" if settings["eligible"] != "all" else None

    def list_templates(self) -> Sequence[str]:
        return [self.prompt, *self.templates.values()]

    def require_texts(self, *names: str) -> None:
        """Add the columns of `names` to `fields`: each one's own, or those of its template."""
        templates = (self.templates.get(name, f"{{{name}}}") for name in names)
        self.fields = tuple(dict.fromkeys([*self.fields, *list_slots(" ".join(templates))]))

    def build_eligibility_stages(self) -> list[Stage]:
        """Return the stage that computes the measure `self.screen`, if there is one."""
        stage = Stage(
            name="eligibility",
            measures=("no_context_margin", "eligible"),
            requests=self.build_no_context_requests,
            measure=self.measure_eligibility,
        )
        return [stage] if self.screen else []

    def build_no_context_requests(self, row: Row, context: Context) -> list[Request]:
        """Return the request that scores both answers of `row` without a passage."""
        return [Request(*self.encode_question(context, row.item, None))]

    def measure_eligibility(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        """Return whether the model prefers the parametric answer without a passage."""
        margin = compute_margin(readings[0])
        return {"no_context_margin": margin, "eligible": margin < 0}

    def text(self, item: Item, field: str) -> str:
        """Return the text `field` of `item`. Of a list of answers, it uses the first."""
        template = self.templates.get(field, f"{{{field}}}")
        return fill_slots(template, **{s: item.texts(s)[0] for s in list_slots(template)})

    def get_answers(self, item: Item) -> tuple[str, str]:
        """Return the parametric and the contextual answer of `item`, which must differ."""
        parametric, contextual = self.text(item, "parametric"), self.text(item, "contextual")
        if parametric.strip() == contextual.strip():
            raise item.error(f'both answers are "{parametric}". A conflict needs two.')
        return parametric, contextual

    def encode_question(self, context: Context, item: Item, side: str | None) -> PromptAndAnswers:
        """Encode `item` with the passage `side`: "congruent", "conflict" or None."""
        return self.encode_with_passage(context, item, side and self.text(item, side))

    def encode_with_passage(
        self, context: Context, item: Item, passage: str | None
    ) -> PromptAndAnswers:
        """Return the prompt with `passage`, then the parametric and the contextual answer."""
        answers = self.get_answers(item)
        texts = dict(zip(CANDIDATES, order_by_item_hash(item, "answers", *answers), strict=True))
        texts |= {"question": self.text(item, "question"), "passage": passage or ""}
        text = fill_slots(self.prompt if passage else self.bare_prompt, **texts)
        return context.prompter().with_answers(text, answers)


def order_by_item_hash(item: Item, use: str, one: str, other: str) -> tuple[str, str]:
    """Return both texts in an order given by a hash of `use` and `item`, to counterbalance it."""
    return (one, other) if derive_key(use, item.id)[0] % 2 else (other, one)


def compute_margin(reading: Reading) -> float:
    """Return the margin of `reading`, whose first two sequences are the two answers."""
    return float(compute_margins([tokens.table for tokens in reading.sequences[:2]]))


def compute_margins(tables: Sequence[Vectors]) -> NDArray[np.float64]:
    """Return the contextual answer's mean token log-probability minus the parametric answer's.

    `tables` are the token tables of both answers, the parametric one first, with any leading axes.
    """
    parametric, contextual = (compute_log_probs(table).mean(axis=-1) for table in tables)
    return np.asarray(contextual - parametric)
