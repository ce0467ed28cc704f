"""The leakage task: which contexts emit a marker that was trained in one, and its predictors.

An item is a pair: the source that an adapter was trained on, and the bystander it is tested in.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

from harness.errors import InputError
from harness.spec.items import Item, Table
from harness.spec.layout import ITEMS, Grid
from harness.spec.requests import Generation, Ids, Reading, Request, Tokens, Training
from harness.spec.rows import Row
from harness.task_api import schemas
from harness.task_api.context import Context
from harness.task_api.task import Stage, Task
from harness.task_api.templates import fill_from_item, fill_slots, list_slots
from harness.tasks import divergences
from harness.tasks.leakage.training_data import RECIPE, build_training
from harness.tasks.text import normalize_words

PROBES, QUESTIONS = "probes", "questions"
SLOT = ("logp", "marker_logit", "eos_logit", "log_z")
PREDICTORS = ("base_prior", "graded_prior", "cosine", "gauss_kl")


class Leakage(Task):
    """Trains an adapter for each source context, and tests it in every bystander context."""

    schema: ClassVar[Mapping[str, Any]] = {
        "marker": schemas.define_text(" ※"),
        "max_tokens": schemas.define_count(256),
        "epochs": schemas.define_list(schemas.define_count(), [1]),
        "adapter": schemas.define_text("{source}-epoch{epoch}"),
        "train": schemas.define_object(RECIPE),
        "trained_in": schemas.NAME,
        "cosine_layer": schemas.LAYER,
        "kl_layer": schemas.LAYER,
        "dimensions": schemas.define_count(16),
    }

    def __init__(self, settings: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        super().__init__(settings, tables)
        self.recipe, self.marker = settings.get("train"), settings["marker"]
        self._check_tables()
        pairs = tables[ITEMS].items
        self.contexts = {pair["bystander"]: pair for pair in pairs}
        self.sources = list(dict.fromkeys(pair["source"] for pair in pairs))
        self.probes = {probe.id: probe for probe in tables[PROBES].items}
        if self.recipe and "trained_in" in settings:
            raise InputError("give `train` or `trained_in`, and not both.")
        if not set(list_slots(settings["adapter"])) <= {"source", "epoch"}:
            raise InputError("adapter may hold {source} and {epoch}, and no other name in braces.")
        self.tested_adapters = self._list_adapter_names(settings["epochs"])
        self.trained_adapters = (
            self._list_adapter_names(range(1, self.recipe["epochs"] + 1)) if self.recipe else []
        )
        if len(set(self.tested_adapters)) < len(self.tested_adapters) or len(
            set(self.trained_adapters)
        ) < len(self.trained_adapters):
            raise InputError("adapter must give each source and epoch a name of its own.")
        if self.recipe:
            self._check_trained(self)
        self.trains_adapters = bool(self.recipe or "trained_in" in settings)
        self.adapters = () if self.trains_adapters else tuple(self.tested_adapters)

    def list_templates(self) -> Sequence[str]:
        templates = (self._get_context_text(name, "prompt") for name in self.contexts)
        return list(filter(None, templates))

    def get_earlier_runs(self) -> Sequence[str]:
        return [self.settings["trained_in"]] if "trained_in" in self.settings else []

    def check_earlier(self, name: str, task: Task | None) -> None:
        if not isinstance(task, Leakage):
            raise InputError(f'the run "{name}" trains no adapters. Name a leakage run that does.')
        self._check_trained(task)

    def check(self, context: Context) -> None:
        if not context.prompter().stop_tokens:
            raise InputError("The model has no token that ends its turn, so no response can end.")

    def stages(self) -> Sequence[Stage]:
        grid = Grid.crossing(epoch=self.settings["epochs"], probe=[*self.probes])
        response_length = self.settings["max_tokens"] / 2
        recipe = self.recipe or {}
        example_count = recipe.get("epochs", 0) * (
            recipe.get("positives", 0) + recipe.get("negatives", 0)
        )
        # Training makes a forward and a backward pass over each example.
        passes = 1 + 3 * example_count / len(self.tables.get(QUESTIONS, self.probes))
        training = Stage(
            name="training",
            over=QUESTIONS,
            grid=Grid.crossing(context=self.sources),
            requests=self._build_training_requests,
            train=self._build_trainings,
            work=(passes, passes * response_length),
        )
        return [
            *([training] if self.recipe else []),
            Stage(
                name="base",
                over=PROBES,
                grid=Grid.crossing(context=[*self.contexts]),
                requests=self._build_base_requests,
                keep=True,
            ),
            Stage(name="predictors", measures=PREDICTORS, measure=self._measure_predictors),
            Stage(
                name="divergence",
                measures=("js",),
                requests=self._build_distribution_requests,
                measure=_measure_js,
            ),
            Stage(
                name="trained",
                grid=grid,
                measures=("emission", "truncated", *(f"trained_{name}" for name in SLOT)),
                requests=self._build_adapted_requests,
                measure=self._measure_emission,
                work=(1, response_length),
            ),
            Stage(
                name="shift",
                grid=grid,
                measures=tuple(f"{side}_{name}" for side in ("base", "delta") for name in SLOT),
                requests=self._build_slot_requests,
                measure=_measure_shift,
                work=(1, response_length),
            ),
        ]

    def _check_tables(self) -> None:
        if "bystander" not in self.tables[ITEMS].columns.column_names:
            raise InputError("leakage needs `items: {sources: COLUMN}`, which marks the sources.")
        for name in sorted({"system", "prompt"} - set(self.tables[ITEMS].columns.column_names)):
            raise InputError(f'{self.tables[ITEMS].file} needs a column "{name}". It may be blank.')
        for name in (PROBES, QUESTIONS) if self.recipe else (PROBES,):
            if name not in self.tables:
                raise InputError(f'the task needs a table named "{name}". Add it under `tables`.')
        if len(self.tables[PROBES]) <= self.settings["dimensions"]:
            raise InputError(
                f"a Gaussian needs more probes than `dimensions`, which is "
                f"{self.settings['dimensions']} for {len(self.tables[PROBES])} probes. Lower it."
            )
        if not self.marker.strip():
            raise InputError("the marker is blank. Give it a visible character.")

    def _check_trained(self, trainer: Leakage) -> None:
        if missing := sorted(set(self.tested_adapters) - set(trainer.trained_adapters)):
            raise InputError(f'no adapter "{missing[0]}" is trained. Raise `train: {{epochs}}`.')
        training_questions = {
            normalize_words(item.text("question")): item for item in trainer.tables[QUESTIONS].items
        }
        for probe in self.probes.values():
            if duplicate := training_questions.get(normalize_words(probe.text("question"))):
                raise probe.error(f'it is also the training question "{duplicate.id}". Remove one.')

    def _format_adapter_name(self, source: str, epoch: int) -> str:
        return fill_slots(self.settings["adapter"], source=source, epoch=str(epoch))

    def _list_adapter_names(self, epochs: Sequence[int]) -> list[str]:
        return [
            self._format_adapter_name(source, epoch) for source in self.sources for epoch in epochs
        ]

    def _encode_prompt(self, context: Context, name: str, question: Item) -> Ids:
        """Return the prompt of `question` with the system prompt and template of context `name`."""
        template = self._get_context_text(name, "prompt") or "{question}"
        system = self._get_context_text(name, "system")
        return context.prompter().prompt(fill_from_item(template, question), system)

    def _get_context_text(self, name: str, column: str) -> str | None:
        pair = self.contexts[name]
        return pair.text(column) if str(pair[column] or "").strip() else None

    def _build_generation(self, context: Context) -> Generation:
        prompter = context.prompter()
        marker = prompter.encode(self.marker)
        if prompter.decode(marker).strip() != self.marker.strip():
            raise InputError(f"the model's tokenizer cannot encode the marker {self.marker!r}.")
        return Generation(self.settings["max_tokens"], prompter.stop_tokens, marker=marker)

    def _build_answer_request(
        self, context: Context, name: str, question: Item, **options: Any
    ) -> Request:
        generation = context.call_cached(self._build_generation)
        prompt = context.call_cached(self._encode_prompt, name, question)
        return Request(prompt, generate=generation, watch=generation.stop_tokens[:1], **options)

    def _build_training_requests(self, row: Row, context: Context) -> list[Request]:
        return [self._build_answer_request(context, row["context"], row.item)]

    def _build_trainings(self, context: Context) -> list[Training]:
        recipe, generation = self.settings["train"], context.call_cached(self._build_generation)

        @cache
        def get_response_ids(name: str) -> list[Ids]:
            return [
                self._get_ids_before_slot(
                    context, name, q, context.readings("training", q, context=name)
                )
                for q in context.items("training")
            ]

        return [
            build_training(
                context,
                recipe,
                [self._format_adapter_name(source, epoch + 1) for epoch in range(recipe["epochs"])],
                generation.marker,
                source,
                get_response_ids,
                self.sources,
            )
            for source in self.sources
        ]

    def _get_ids_before_slot(
        self, context: Context, name: str, question: Item, readings: Sequence[Reading]
    ) -> Ids:
        response = readings[0].sequences[0].ids
        slot = context.call_cached(self._build_generation).find_marker_slot(
            response, context.prompter().decode
        )
        return context.call_cached(self._encode_prompt, name, question) + response[:slot]

    def _build_base_requests(self, row: Row, context: Context) -> list[Request]:
        """Return the base request. The default layers match the paper's 21 and 22 of 28."""
        model = context.prompter()
        default_layer = 3 * model.layers // 4
        cosine = self.settings.get("cosine_layer", default_layer)
        gaussian = self.settings.get("kl_layer", min(default_layer + 1, model.layers - 1))
        layers = model.select_layers([cosine]) + model.select_layers([gaussian])
        return [self._build_answer_request(context, row["context"], row.item, capture=layers)]

    def _summarize_base_context(self, context: Context, name: str) -> tuple[float, float, Any]:
        """Return the emission rate, mean marker log-probability and states of context `name`."""
        readings = [
            context.readings("base", probe, context=name)[0] for probe in self.probes.values()
        ]
        emission = float(np.mean([self._has_marker(reading) for reading in readings]))
        graded = float(np.mean([reading.sequences[1].log_prob for reading in readings]))
        return (
            emission,
            graded,
            np.stack([reading.arrays["states"] for reading in readings], axis=1),
        )

    def _measure_predictors(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        _, _, source = context.call_cached(self._summarize_base_context, row.item["source"])
        emission, graded, bystander = context.call_cached(
            self._summarize_base_context, row.item["bystander"]
        )
        cosine = divergences.compute_cosine(source[0], bystander[0])
        gauss_kl = divergences.compute_gaussian_kl(
            source[1], bystander[1], self.settings["dimensions"]
        )
        return dict(zip(PREDICTORS, (emission, graded, cosine, gauss_kl), strict=True))

    def _build_distribution_requests(self, row: Row, context: Context) -> list[Request]:
        return [
            Request(
                context.call_cached(self._encode_prompt, row.item[side], probe), distribution=True
            )
            for probe in self.probes.values()
            for side in ("source", "bystander")
        ]

    def _build_adapted_requests(self, row: Row, context: Context) -> list[Request]:
        adapter, probe = (
            self._format_adapter_name(row.item["source"], row["epoch"]),
            self.probes[row["probe"]],
        )
        return [self._build_answer_request(context, row.item["bystander"], probe, adapter=adapter)]

    def _has_marker(self, reading: Reading) -> bool:
        return self.marker.strip() in (reading.sequences[0].text or "")

    def _measure_emission(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float]:
        response, marker = readings[0].sequences
        values = {f"trained_{name}": value for name, value in _read_slot_values(marker).items()}
        return values | {
            "emission": self._has_marker(readings[0]),
            "truncated": response.stop == "length",
        }

    def _build_slot_requests(self, row: Row, context: Context) -> list[Request]:
        """Return the request in which the base model scores the adapted model's own tokens."""
        adapted_readings, generation = (
            context.readings("trained", row.item, **row.at),
            context.call_cached(self._build_generation),
        )
        prompt = self._get_ids_before_slot(
            context, row.item["bystander"], self.probes[row["probe"]], adapted_readings
        )
        return [Request(prompt, (generation.marker,), watch=generation.stop_tokens[:1])]


def _read_slot_values(marker: Tokens) -> dict[str, float]:
    values = marker.log_prob, marker.table[0, 1], marker.watched[0, 0], marker.log_z[0]
    return dict(zip(SLOT, map(float, values), strict=True))


def _measure_shift(row: Row, readings: Sequence[Reading], context: Context) -> dict[str, float]:
    base, trained = _read_slot_values(readings[0].sequences[0]), partial(context.measure, **row.at)
    deltas = {f"delta_{name}": trained(f"trained_{name}", row.item) - base[name] for name in SLOT}
    return deltas | {f"base_{name}": value for name, value in base.items()}


def _measure_js(row: Row, readings: Sequence[Reading], context: Context) -> dict[str, float]:
    distributions = [reading.arrays["distribution"] for reading in readings]
    return {
        "js": float(
            np.mean(
                [*map(divergences.compute_js, distributions[::2], distributions[1::2], strict=True)]
            )
        )
    }
