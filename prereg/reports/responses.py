"""A few generated responses from each run, for the page."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from harness.results.reader import AttemptResults
from harness.spec.layout import Level, StageLayout

RESPONSES_PER_STAGE = 3
MAX_CHARACTERS = 600
# The first of these that an item has is shown beside its response.
INPUT_FIELDS = ("question", "prompt", "text")


@dataclass(frozen=True)
class Response:
    """What the model generated for one row, and that row's measures."""

    run: str
    stage: str
    item: str
    input: str
    at: dict[str, Level]
    text: str
    measures: dict[str, float]


def sample_responses(results: AttemptResults, record_digest: str) -> Iterator[Response]:
    """Yield responses from each stage of `results`. `record_digest` seeds the choice of rows."""
    rng = random.Random(record_digest)
    for stage in () if results.attempt.imported else results.design.stages.values():
        row_count = results.count_rows(stage)
        for row in sorted(rng.sample(range(row_count), min(row_count, RESPONSES_PER_STAGE))):
            sequences = (s for reading in results.readings(stage, row) for s in reading.sequences)
            texts = [tokens.text for tokens in sequences if tokens.text is not None]
            if texts:
                yield _describe_row(results, stage, row, texts[0])


def _describe_row(results: AttemptResults, stage: StageLayout, row: int, text: str) -> Response:
    item_index, condition = divmod(row, stage.grid.size)
    item = results.design.tables[stage.over].items[results.get_item_indices(stage)[item_index]]
    inputs = (str(item[field]) for field in INPUT_FIELDS if item[field])
    return Response(
        run=results.attempt.run,
        stage=stage.name,
        item=item.id,
        input=_truncate(next(inputs, "")),
        at=stage.grid.get_levels(condition),
        text=_truncate(text),
        measures={name: float(results.read_values(name).flat[row]) for name in stage.measures},
    )


def _truncate(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…"
