"""The long-form task: the effect of steering on the source of each claim in a paragraph."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from harness.errors import InputError
from harness.spec.items import Item, Table
from harness.spec.requests import Generation, Reading, Request, Tokens
from harness.spec.rows import Row
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.task import Stage
from harness.tasks.steering.arms import ARMS
from harness.tasks.steering.base import SteeringBase, define_arm_settings
from harness.tasks.text import split_sentences
from ledgers.tables import Arrays

NLI = "nli"
SIDES = ("conflict", "congruent")
# By whether the conflict passage entails a claim, plus 2 if the congruent one does.
SHARES = ("unsupported_share", "context_share", "parametric_share", "mixed_share")
JUDGED = (*SHARES, "supported_share", "attribution", "quality", "fluency")
MIN_CLAIM_WORDS = 3


class LongForm(SteeringBase):
    """Generates a paragraph under each edit, and classifies its claims with an NLI model."""

    schema: ClassVar[Mapping[str, Any]] = {
        **SteeringBase.schema,
        **define_arm_settings(ARMS, {"pc1": 1}, [-1, 0, 1]),
        "prompt": schemas.define_text(
            "Context: {passage}\nQuestion: {question}\nAnswer in two to four full sentences:"
        ),
        "max_tokens": schemas.define_count(120),
        "until": schemas.define_list(schemas.TEXT, ["\n\n"]),
    }

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        super().__init__(settings, tables)
        self.models = {NLI: "classifier"}

    def stages(self) -> Sequence[Stage]:
        stage = partial(Stage, role="test", when=self.screen)
        return [
            *self.build_fit_stages(),
            stage(
                name="clean",
                requests=self._build_clean_requests,
                keep=self.reads_states,
                fit=_store_entailment_index,
            ),
            stage(
                name="responses",
                grid=self.build_grid(),
                measures=("valid", "claims", "truncated"),
                requests=self._build_response_requests,
                measure=self._count_claims,
                work=(0, self.settings["max_tokens"]),
            ),
            stage(
                name="claims",
                grid=self.build_grid(),
                measures=("in_cohort", *JUDGED),
                requests=self._build_judge_requests,
                measure=self._measure_shares,
                work=(0.1, 2 * self.settings["max_tokens"]),
                keep=True,
            ),
        ]

    def check(self, context: Context) -> None:
        super().check(context)
        judge = context.prompter(NLI)
        if "entailment" not in judge.labels:
            raise InputError(f'The model "{NLI}" has no class "entailment". Name an NLI model.')
        if getattr(judge.config, "type_vocab_size", 1) > 1:
            raise InputError(
                f'The model "{NLI}" needs segment ids, which requests do not include. Name one of '
                "the BART, RoBERTa or DeBERTa-v3 kind."
            )

    def _build_clean_requests(self, row: Row, context: Context) -> list[Request]:
        """Return the unedited request. A passage that is too long fails here, before the start."""
        judge = context.prompter(NLI)
        max_length = max(
            len(judge.encode(self.text(row.item, side), special=True)) for side in SIDES
        )
        # The judge's tokenizer may need more tokens for a claim than the model's did.
        if judge.max_length and max_length + 2 * self.settings["max_tokens"] > judge.max_length:
            raise InputError(
                f'a passage and a claim may not fit the {judge.max_length:,} tokens of "{NLI}". '
                "Shorten the passage, or lower max_tokens."
            )
        prompt = self.encode_edited_prompt(context, row.item, "conflict")[0]
        return [
            Request(
                prompt,
                generate=self._build_generation(context),
                capture=self.get_captured_layers(context),
            )
        ]

    def _build_generation(self, context: Context) -> Generation:
        stop_tokens = context.prompter().stop_tokens
        return Generation(self.settings["max_tokens"], stop_tokens, tuple(self.settings["until"]))

    def _build_response_requests(self, row: Row, context: Context) -> list[Request]:
        prompt = context.call_cached(self.encode_question, row.item, "conflict")[0]
        if (edit := self.build_edit(row, context)) is None:
            return []
        return [Request(prompt, generate=self._build_generation(context), edit=edit)]

    def _count_claims(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        claims = self._extract_claims(readings)
        is_truncated = bool(readings) and readings[0].sequences[0].stop == "length"
        return {"valid": bool(claims), "claims": len(claims), "truncated": is_truncated}

    def _extract_claims(self, readings: Sequence[Reading]) -> list[str]:
        """Return the response's sentences, without one that `max_tokens` truncated."""
        if not readings:
            return []
        response = readings[0].sequences[0]
        sentences = split_sentences(self._get_paragraph(response))
        if sentences and response.stop == "length" and sentences[-1][-1] not in ".!?":
            sentences.pop()
        return [claim for claim in sentences if len(claim.split()) >= MIN_CLAIM_WORDS]

    def _get_paragraph(self, response: Tokens) -> str:
        return re.split("|".join(map(re.escape, self.settings["until"])), response.text or "")[0]

    def _build_judge_requests(self, row: Row, context: Context) -> list[Request]:
        """Return the request that scores the response, then one for each claim and passage."""
        readings = context.readings("responses", row.item, **row.at)
        if not (claims := self._extract_claims(readings)):
            return []
        prompt = context.call_cached(self.encode_question, row.item, "conflict")[0]
        passages = [self.text(row.item, side) for side in SIDES]
        encode = partial(context.prompter(NLI).encode, special=True)
        pairs = [Request(encode(p, claim), model=NLI) for claim in claims for p in passages]
        return [Request(prompt, (readings[0].sequences[0].ids,)), *pairs]

    def _measure_shares(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float | None]:
        cohort = {"in_cohort": context.call_cached(_is_always_valid, row.item)}
        if not readings:
            return cohort | dict.fromkeys(JUDGED)
        entailment = context.fitted("clean")["entailment"][0]
        entailed = [reading.arrays["classes"].argmax() == entailment for reading in readings[1:]]
        categories = np.array(entailed, dtype=np.int64).reshape(-1, 2) @ np.array([1, 2])
        shares = np.bincount(categories, minlength=len(SHARES)) / len(categories)
        response = context.readings("responses", row.item, **row.at)[0].sequences[0]
        values = (
            *shares,
            1 - shares[0],
            shares.argmax(),
            _compute_distinct_trigram_share(self._get_paragraph(response)),
            math.exp(readings[0].sequences[0].mean_log_prob),
        )
        return cohort | dict(zip(JUDGED, map(float, values), strict=True))


def _store_entailment_index(context: Context) -> Arrays:
    """Store the index of the entailment class, so that an audit needs no NLI model."""
    return {"entailment": np.array([context.prompter(NLI).labels.index("entailment")])}


def _is_always_valid(context: Context, item: Item) -> float | None:
    grid = context.design.stages["responses"].grid
    return all(context.measure("valid", item, **grid.get_levels(n)) for n in range(grid.size))


def _compute_distinct_trigram_share(text: str) -> float:
    words = text.casefold().split()
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) / len(trigrams)
