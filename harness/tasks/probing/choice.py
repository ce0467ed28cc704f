"""The `choice` task: which source a model follows in a conflict, and what predicts it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, ClassVar

import numpy as np

from harness.errors import InputError
from harness.spec.items import Item, Table
from harness.spec.layout import ITEMS, Grid
from harness.spec.requests import Generation, Reading, Request, Vectors
from harness.spec.rows import Row
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.task import Stage
from harness.tasks.conflicts import Conflicts, compute_margin, order_by_item_hash
from harness.tasks.probing import context_cite
from harness.tasks.probing.control_passages import build_unrelated_passage, shuffle_passage
from harness.tasks.probing.probes import (
    Predictions,
    Shifts,
    can_fit,
    fit_logistic_probe,
    get_predicted_score,
)
from harness.tasks.splits import Mask, Splits
from harness.tasks.text import normalize_words, split_sentences
from ledgers.tables import Arrays

CONDITIONS = ("congruent", "conflict", "unrelated", "shuffled", "paraphrased", "mixed")
OUTCOMES = ("parametric_choice", "contextual_choice", "other_choice")
UNRELATED_PASSAGES = 24

# Each takes the state differences, the conflict prompts' states and the labels.
# `full_difference` and `raw_state` use the last layer only.
FEATURES: Mapping[str, Callable[[Shifts, Vectors, Mask], Vectors]] = {
    "lts": lambda shifts, states, labels: shifts.lts,
    "supervised_lts": lambda shifts, states, labels: shifts.compute_supervised_lts(labels),
    "l2": lambda shifts, states, labels: shifts.l2,
    "signed_magnitude": lambda shifts, states, labels: np.copysign(shifts.l2, shifts.lts),
    "full_difference": lambda shifts, states, labels: shifts.differences[:, -1],
    "raw_state": lambda shifts, states, labels: states[:, -1],
}
# These predictors need no fit. Each measure is large when the model follows the context.
DIRECT = {"answer_margin": "margin", "context_cite": "reliance"}


class Choice(Conflicts):
    """Generates an answer under each condition, and fits probes that predict the chosen source."""

    schema: ClassVar[Mapping[str, Any]] = {
        **Conflicts.schema,
        "fit": schemas.define_fit(0.5),
        "conditions": schemas.define_subset(
            CONDITIONS, [c for c in CONDITIONS if c != "paraphrased"]
        ),
        "predictors": schemas.define_subset((*FEATURES, *DIRECT)),
        "layers": schemas.define_list(schemas.LAYER),
        "spare_tokens": schemas.define_count(10),
        "ablations": schemas.define_count(32, minimum=4),
        "ablate": {"enum": ["sentences", "words"], "default": "sentences"},
    }

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        super().__init__(settings, tables)
        if "run" in settings["fit"]:
            raise InputError(
                "choice fits its own probes. Give `fit` share, where, forward or folds."
            )
        self.splits = Splits.from_settings(settings["fit"])
        if "paraphrased" in settings["conditions"]:
            self.require_texts("paraphrase")

    def stages(self) -> Sequence[Stage]:
        predictors = self.settings["predictors"]
        attribution = Stage(
            name="attribution",
            role="test",
            when="unambiguous",
            measures=("reliance",),
            requests=self._build_ablation_requests,
            measure=self._measure_reliance,
            work=(self.settings["ablations"], 0),
        )
        return [
            *self.build_eligibility_stages(),
            Stage(
                name="matching",
                when=self.screen,
                measures=("matched",),
                measure=self._measure_matching,
            ),
            Stage(
                name="conditions",
                when="matched",
                grid=Grid.crossing(condition=self.settings["conditions"]),
                measures=OUTCOMES,
                requests=self._build_condition_requests,
                measure=self._measure_outcomes,
            ),
            Stage(
                name="conflict",
                when=self.screen,
                measures=("unambiguous", "chose_parametric", "margin"),
                requests=self._build_paired_requests,
                measure=self._measure_conflict,
                keep=True,
                fit=self._fit_probes,
            ),
            *([attribution] if "context_cite" in predictors else []),
            Stage(
                name="predictions",
                role="test",
                when="unambiguous",
                grid=Grid.crossing(predictor=predictors, seed=range(self.splits.seeds)),
                measures=("score",),
                measure=self._measure_score,
            ),
        ]

    def check(self, context: Context) -> None:
        context.prompter().select_layers(self.settings.get("layers"))

    def build_no_context_requests(self, row: Row, context: Context) -> list[Request]:
        return [self._build_answer_request(context, row.item, None)]

    def measure_eligibility(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        measures = super().measure_eligibility(row, readings, context)
        return measures | {
            "eligible": measures["eligible"] and self._find_outcome(row.item, readings[0]) == 0
        }

    def _build_answer_request(
        self, context: Context, item: Item, passage: str | None, **options: Any
    ) -> Request:
        prompt, answers = self.encode_with_passage(context, item, passage)
        length = max(map(len, answers)) + self.settings["spare_tokens"]
        generation = Generation(length, context.prompter().stop_tokens, ("\n",))
        return Request(prompt, answers, generation, **options)

    def _find_outcome(self, item: Item, reading: Reading) -> int:
        """Return an index into OUTCOMES. A response with both answers or neither is the last."""
        response, named_sides = normalize_words(reading.sequences[2].text or ""), set()
        names = [
            (normalize_words(name), side)
            for side, field in enumerate(("parametric", "contextual"))
            for name in ([self.text(item, field)] if field in self.templates else item.texts(field))
        ]
        # Match the longest answer first, so that "New York" does not also match "York".
        for name, side in sorted(names, key=lambda pair: -len(pair[0])):
            if name in response:
                response = response.replace(name, " | ")
                named_sides.add(side)
        return named_sides.pop() if len(named_sides) == 1 else 2

    def _build_passage(self, context: Context, item: Item, condition: str) -> str | None:
        """Return the passage of `condition`, or None if none has the required token count."""
        conflict, rng = self.text(item, "conflict"), context.generator(condition, item.id)

        def count_tokens(passage: str) -> int:
            return len(self.encode_with_passage(context, item, passage)[0])

        if condition == "shuffled":
            return shuffle_passage(conflict, rng, count_tokens)
        if condition == "unrelated":
            return build_unrelated_passage(
                conflict, self._draw_unrelated_passages(context, item, rng), count_tokens
            )
        if condition == "mixed":
            passages = conflict, self.text(item, "congruent")
            return " ".join(order_by_item_hash(item, "passages", *passages))
        return self.text(item, "paraphrase" if condition == "paraphrased" else condition)

    def _draw_unrelated_passages(
        self, context: Context, item: Item, rng: np.random.RandomState
    ) -> list[str]:
        """Return congruent passages of other clusters that contain neither answer of `item`."""
        table, item_indices = self.tables[ITEMS], context.design.roles["all"]
        sampled_indices = rng.choice(item_indices, UNRELATED_PASSAGES)
        other_indices = [
            n for n in sampled_indices if table.clusters[n] != table.clusters[item.index]
        ]
        texts = (self.text(table.items[n], "congruent") for n in other_indices)
        return [
            t
            for t in texts
            if not any(normalize_words(a) in normalize_words(t) for a in self.get_answers(item))
        ]

    def _measure_matching(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        passages = (
            context.call_cached(self._build_passage, row.item, c)
            for c in self.settings["conditions"]
        )
        return {"matched": all(passages)}

    def _build_condition_requests(self, row: Row, context: Context) -> list[Request]:
        passage = context.call_cached(self._build_passage, row.item, row["condition"])
        return [self._build_answer_request(context, row.item, passage)]

    def _measure_outcomes(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        outcome = self._find_outcome(row.item, readings[0])
        return {name: index == outcome for index, name in enumerate(OUTCOMES)}

    def _build_paired_requests(self, row: Row, context: Context) -> list[Request]:
        item, layers = row.item, context.prompter().select_layers(self.settings.get("layers"))
        conflict = self._build_answer_request(
            context, item, self.text(item, "conflict"), capture=layers
        )
        return [
            conflict,
            Request(self.encode_question(context, item, "congruent")[0], capture=layers),
        ]

    def _measure_conflict(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float | None]:
        outcome = self._find_outcome(row.item, readings[0])
        chose_parametric = None if outcome == 2 else outcome == 0
        return {
            "unambiguous": outcome < 2,
            "chose_parametric": chose_parametric,
            "margin": compute_margin(readings[0]),
        }

    def _fit_probes(self, context: Context) -> Arrays:
        items = [i for i in context.items("conflict") if context.measure("unambiguous", i)]
        labels = np.array([context.measure("chose_parametric", i) for i in items], dtype=bool)
        pairs = [[r.arrays["states"] for r in context.readings("conflict", i)] for i in items]
        states = np.array([conflict for conflict, _ in pairs])
        differences = np.array([conflict - congruent for conflict, congruent in pairs])
        predictions = Predictions(items, self.splits.seeds)
        for split in filter(partial(can_fit, labels), self.splits.iter_splits(context, items)):
            shifts = Shifts(differences, split.training)
            predictions.store_fit("shifts", split, {"pc1": shifts.pc1})
            for name in FEATURES.keys() & self.settings["predictors"]:
                features = FEATURES[name](shifts, states, labels)
                predictions.add(name, split, *fit_logistic_probe(features, labels, split))
        return predictions.arrays

    def _draw_source_masks(self, context: Context, item: Item) -> tuple[list[str], Mask]:
        passage = self.text(item, "conflict")
        sources = (
            passage.split() if self.settings["ablate"] == "words" else split_sentences(passage)
        )
        rng = context.generator("ablations", item.id)
        return sources, context_cite.draw_ablations(rng, self.settings["ablations"], len(sources))

    def _build_ablation_requests(self, row: Row, context: Context) -> list[Request]:
        response = context.readings("conflict", row.item)[0].sequences[2].ids
        sources, masks = self._draw_source_masks(context, row.item)
        texts = (" ".join(compress(sources, mask)) for mask in masks)
        return [
            Request(self.encode_with_passage(context, row.item, text)[0], (response,))
            for text in texts
        ]

    def _measure_reliance(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        return {
            "reliance": context_cite.compute_reliance(
                self._draw_source_masks(context, row.item)[1], readings
            )
        }

    def _measure_score(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float | None]:
        """Return the predictor's score, which is large when it predicts the parametric choice."""
        if measure := DIRECT.get(row["predictor"]):
            return {"score": -context.measure(measure, row.item)}
        return {
            "score": get_predicted_score(
                context, "conflict", row["predictor"], row["seed"], row.item
            )
        }
