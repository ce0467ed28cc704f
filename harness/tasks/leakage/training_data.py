"""Training data for a marker: one adapter for each source, on the base model's responses."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

from harness.spec.requests import Example, Ids, Training
from harness.task_api import schemas
from harness.task_api.context import Context

RECIPE = {
    "rank": schemas.define_count(32),
    "alpha": schemas.define_positive(64),
    "positives": schemas.define_count(300),
    "negatives": schemas.define_count(300, minimum=0),
    "epochs": schemas.define_count(1),
    "learning_rate": schemas.define_positive(1e-4),
    "batch": schemas.define_count(16),
}


def build_training(
    context: Context,
    recipe: Mapping[str, Any],
    checkpoints: Sequence[str],
    marker: Ids,
    source: str,
    get_response_ids: Callable[[str], list[Ids]],
    sources: Sequence[str],
) -> Training:
    """Return the training that teaches `marker` to `source`, with the settings `recipe`.

    `get_response_ids(name)` returns each training prompt of a source, with the base response.
    Under the source, the loss is on the marker and the end of the turn. Under the other sources
    it is on the end alone, so that the marker is learned for the source only.
    """
    end_ids = context.prompter().stop_tokens[:1]
    generator = context.generator("implant", source)

    def draw_sequences(sequences: list[Ids], count: int) -> list[Ids]:
        return [sequences[n] for n in islice(cycle(generator.permutation(len(sequences))), count)]

    others = [ids for other in sources if other != source for ids in get_response_ids(other)]
    examples = [
        Example(ids, marker + end_ids)
        for ids in draw_sequences(get_response_ids(source), recipe["positives"])
    ]
    examples += [Example(ids, end_ids) for ids in draw_sequences(others, recipe["negatives"])]
    return Training(
        checkpoints=tuple(checkpoints),
        examples=examples,
        rank=recipe["rank"],
        alpha=recipe["alpha"],
        learning_rate=recipe["learning_rate"],
        batch=recipe["batch"],
        seed=int(generator.randint(2**31)),
    )
