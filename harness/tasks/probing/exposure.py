"""The `exposure` task: whether paired states show that a model was trained on a text."""

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from harness.errors import InputError
from harness.spec.items import Item, Table
from harness.spec.layout import ITEMS, Grid
from harness.spec.requests import Generation, Ids, Reading, Request
from harness.spec.rows import Row
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.task import Stage, Task
from harness.task_api.templates import fill_slots, list_slots, remove_slot_line, require_slots
from harness.tasks import divergences
from harness.tasks.probing.control_passages import shuffle_passage
from harness.tasks.probing.membership import PAIRED, SHORTCUTS, fit_probes, format_score_name
from harness.tasks.probing.probes import get_predicted_score
from harness.tasks.splits import Splits

EMBEDDER = "embedder"
BASELINES = ("no_context", "shuffled")

# These predictors need no fit. The sign makes a member's score large.
LIKELIHOODS = {
    "perplexity": ("log_perplexity", -1),
    "zlib": ("zlib_ratio", -1),
    "min_k": ("min_k", 1),
}
DEFAULT_PREDICTORS = ("lts", "l2", *LIKELIHOODS, *SHORTCUTS[:-1])


class Exposure(Task):
    """Scores each text with likelihood, hidden-state and text-only predictors of membership."""

    schema: ClassVar[Mapping[str, Any]] = {
        "prompts": schemas.define_list(
            schemas.TEXT, ["Context: {passage}\nContinue the text: {opening}"]
        ),
        "opening_words": schemas.define_count(4),
        "versus": schemas.define_subset(BASELINES),
        "predictors": schemas.define_subset(
            (*PAIRED, *LIKELIHOODS, *SHORTCUTS), DEFAULT_PREDICTORS
        ),
        "layers": schemas.define_list(schemas.LAYER),
        "k": {"type": "number", "exclusiveMinimum": 0, "maximum": 100, "default": 20},
        "max_tokens": schemas.define_count(32),
        "permutations": schemas.define_count(0, minimum=0),
        "fit": schemas.define_fit(0.5),
    }

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        super().__init__(settings, tables)
        if "run" in settings["fit"]:
            raise InputError(
                "exposure fits its own probes. Give `fit` share, where, forward or folds."
            )
        for prompt in settings["prompts"]:
            require_slots("each of prompts", prompt, ["passage", "opening"])
            if not list_slots(remove_slot_line(prompt, "passage")):
                raise InputError("a prompt must have {passage} and {opening} on different lines.")
        items = tables[ITEMS]
        self.passage = (
            "passage" if "passage" in (*items.fields, *items.columns.column_names) else "text"
        )
        self.fields = tuple(dict.fromkeys(("text", "label", self.passage)))
        self.predictors, self.splits = settings["predictors"], Splits.from_settings(settings["fit"])
        if {"embedding", "output_text"} & set(self.predictors):
            self.models = {EMBEDDER: "embedding"}

    def list_templates(self) -> Sequence[str]:
        return list(self.settings["prompts"])

    def stages(self) -> Sequence[Stage]:
        templates, versus = range(len(self.settings["prompts"])), self.settings["versus"]
        single_stage = partial(
            Stage, grid=Grid.crossing(template=templates, shown=["context", *versus])
        )
        paired_stage = partial(Stage, grid=Grid.crossing(template=templates, versus=versus))
        stages_by_predictors = {
            ("lts", "lts_trees", "l2"): [
                single_stage(name="states", requests=self._build_state_requests, keep=True)
            ],
            ("embedding",): [
                Stage(name="embeddings", requests=_build_text_embedding_requests, keep=True)
            ],
            ("output_kl",): [
                paired_stage(
                    name="divergence",
                    measures=("kl",),
                    requests=self._build_distribution_requests,
                    measure=_measure_kl,
                )
            ],
            ("output_text",): [
                single_stage(name="outputs", requests=self._build_generation_requests),
                paired_stage(
                    name="distance",
                    measures=("text_distance",),
                    requests=_build_output_embedding_requests,
                    measure=_measure_distance,
                    keep=True,
                ),
            ],
        }
        likelihood = Stage(
            name="likelihood",
            measures=("member", "log_perplexity", "zlib_ratio", "min_k"),
            requests=_build_likelihood_requests,
            measure=self._measure_likelihood,
            fit=partial(fit_probes, self.settings),
        )
        grid = Grid.crossing(
            predictor=self.predictors,
            template=templates,
            versus=versus,
            permutation=range(1 + self.settings["permutations"]),
            seed=range(self.splits.seeds),
        )
        return [
            *(
                s
                for predictors, stages in stages_by_predictors.items()
                if set(predictors) & set(self.predictors)
                for s in stages
            ),
            likelihood,
            Stage(
                name="predictions",
                role="test",
                grid=grid,
                measures=("score",),
                measure=_measure_score,
            ),
        ]

    def _encode_prompt(self, context: Context, item: Item, template: int, shown: str) -> Ids:
        prompt, passage = self.settings["prompts"][template], item.text(self.passage)
        opening = " ".join(item.text("text").split()[: self.settings["opening_words"]])

        def encode_text(text: str, passage: str) -> Ids:
            return context.prompter().prompt(fill_slots(text, passage=passage, opening=opening))

        if shown == "no_context":
            return encode_text(remove_slot_line(prompt, "passage"), "")
        if shown == "shuffled":
            rng = context.generator(shown, item.id)
            matched = shuffle_passage(passage, rng, lambda text: len(encode_text(prompt, text)))
            passage = matched or " ".join(reversed(passage.split()))
        return encode_text(prompt, passage)

    def _build_state_requests(self, row: Row, context: Context) -> list[Request]:
        layers = context.prompter().select_layers(self.settings.get("layers"))
        return [
            Request(
                self._encode_prompt(context, row.item, row["template"], row["shown"]),
                capture=layers,
            )
        ]

    def _build_distribution_requests(self, row: Row, context: Context) -> list[Request]:
        prompt = partial(self._encode_prompt, context, row.item, row["template"])
        return [Request(prompt(shown), distribution=True) for shown in ("context", row["versus"])]

    def _build_generation_requests(self, row: Row, context: Context) -> list[Request]:
        generation = Generation(self.settings["max_tokens"], context.prompter().stop_tokens)
        return [
            Request(
                self._encode_prompt(context, row.item, row["template"], row["shown"]),
                (),
                generation,
            )
        ]

    def _measure_likelihood(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        log_probs = sorted(readings[0].sequences[0].log_probs)
        loss, token_count = (
            -np.mean(log_probs),
            max(int(len(log_probs) * self.settings["k"] / 100), 1),
        )
        return {
            "member": row.item.flag("label"),
            "log_perplexity": float(loss),
            "zlib_ratio": float(loss / len(zlib.compress(row.item.text("text").encode()))),
            "min_k": float(np.mean(log_probs[:token_count])),
        }


def _measure_score(
    row: Row, readings: Sequence[Reading], context: Context
) -> dict[str, float | None]:
    if direct := LIKELIHOODS.get(row["predictor"]):
        return {"score": direct[1] * context.measure(direct[0], row.item)}
    name = format_score_name(row["predictor"], (row["template"], row["versus"]), row["permutation"])
    return {"score": get_predicted_score(context, "likelihood", name, row["seed"], row.item)}


def _build_likelihood_requests(row: Row, context: Context) -> list[Request]:
    row.item.flag("label")
    ids = context.prompter().encode(row.item.text("text"), special=True)
    if len(ids) < 2:
        raise InputError("the text is one token, which has no likelihood. Lengthen it.")
    return [Request(ids[:1], (ids[1:],))]


def _build_embedding_request(context: Context, text: str) -> Request:
    return Request(context.prompter(EMBEDDER).encode(text, special=True), model=EMBEDDER)


def _build_text_embedding_requests(row: Row, context: Context) -> list[Request]:
    return [_build_embedding_request(context, row.item.text("text"))]


def _build_output_embedding_requests(row: Row, context: Context) -> list[Request]:
    output = partial(context.readings, "outputs", row.item, template=row["template"])
    texts = (output(shown=shown)[0].sequences[0].text for shown in ("context", row["versus"]))
    return [_build_embedding_request(context, text or "") for text in texts]


def _measure_distance(row: Row, readings: Sequence[Reading], context: Context) -> dict[str, float]:
    return {
        "text_distance": 1 - divergences.compute_cosine(*(r.arrays["embedding"] for r in readings))
    }


def _measure_kl(row: Row, readings: Sequence[Reading], context: Context) -> dict[str, float]:
    return {"kl": divergences.compute_kl(*(reading.arrays["distribution"] for reading in readings))}
