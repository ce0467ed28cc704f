"""The steering sweep through `prereg run`, ledgers written, beside a KV-cache baseline.

Each item has 3 blocks x 8 doses x 43 arms. There is no dose 0, which costs the engine nothing.
The engine's time is the journal's, from the fit to the seal, without hashing, loading and fitting.
"""

import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import PreTrainedModel

import prereg
from benchmarks.steering_baselines import score_with_kv_cache, score_with_nnsight
from benchmarks.subject import ON_GPU, get_subject, wrap_in_nnsight
from benchmarks.timing import Comparison, find_fastest_size, time_job
from harness.engine import Engine
from harness.spec.requests import Request
from prereg.study.history import History

DOSES = [-2, -1, -0.5, -0.25, 0.25, 0.5, 1, 2]
WORDS = ("river", "stone", "garden", "winter", "market", "letter", "bridge", "forest", "window")
NNSIGHT_SAMPLE, NNSIGHT_BATCH = 64, 16


@dataclass(frozen=True)
class Shape:
    prompt_length: int
    answer_lengths: tuple[int, int]
    item_count: int


if ON_GPU:
    SHAPES = (Shape(59, (1, 1), 48), Shape(64, (2, 6), 16), Shape(292, (2, 6), 8))
    PEER_BATCHES, PEER_SAMPLE = (258, 516, 1032), 2064
else:
    SHAPES = (Shape(59, (1, 1), 4), Shape(64, (2, 6), 1), Shape(292, (2, 6), 1))
    PEER_BATCHES, PEER_SAMPLE = (32, 64, 128), 128


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    model, timings = get_subject().load_model(), []
    matrix_rate = _measure_matrix_rate(model)
    for shape in SHAPES[:1] if quick else SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            study = Path(directory)
            _write_study(study, shape)
            seconds, requests = _run_sweep(study)
            margins = prereg.rows(study, "sweep").margin.to_numpy()
            audit_seconds, _ = time_job(partial(prereg.verify_ledger, study))
        lengths = len(requests[0].prompt), *map(len, requests[0].score)
        assert lengths == (shape.prompt_length, *shape.answer_lengths)
        score_sample = partial(score_with_kv_cache, model, requests[:PEER_SAMPLE])
        batch_size = find_fastest_size(score_sample, PEER_BATCHES)
        peer_seconds, scores = time_job(partial(score_with_kv_cache, model, requests, batch_size))
        _assert_same_margins(scores, margins, shape)
        job = f"steering, {len(requests):,} rows, {lengths[0]} + {shape.answer_lengths} tokens"
        # Other load lowers the measured rate, which would overstate the share.
        matrix_rate = max(matrix_rate, _measure_matrix_rate(model))
        share = _count_operations(model, requests) / seconds / matrix_rate
        note = f"{len(requests) / seconds:,.0f} rows/s, {share:.0%} of the matrix rate"
        target = 4 if ON_GPU else 2
        yield Comparison(job, seconds, f"KV cache by {batch_size}", peer_seconds, target, note)
        timings.append((seconds, peer_seconds))
        if shape is SHAPES[0]:
            yield Comparison("audit of that ledger, from its token rows", audit_seconds)
        if shape is SHAPES[0] and find_spec("nnsight") and not ON_GPU:
            score = partial(score_with_nnsight, wrap_in_nnsight(get_subject().load_model()))
            score(requests[:1], 1)
            peer_seconds, scores = time_job(
                partial(score, requests[:NNSIGHT_SAMPLE], NNSIGHT_BATCH)
            )
            _assert_same_margins(scores, margins[:NNSIGHT_SAMPLE], shape)
            peer_seconds *= len(requests) / NNSIGHT_SAMPLE
            note = f"peer scaled from {NNSIGHT_SAMPLE} rows"
            yield Comparison(job, seconds, "nnsight", peer_seconds, 2, note)
    seconds, peer_seconds = map(statistics.geometric_mean, zip(*timings, strict=True))
    target = 4 if ON_GPU else 6
    yield Comparison("steering, geometric mean", seconds, "KV cache", peer_seconds, target)


def _write_study(study: Path, shape: Shape) -> None:
    """Write and lock the study. Each word is one token, and the prompt's template adds eight."""
    rng = np.random.default_rng(shape.prompt_length)

    def draw_text(token_count: int) -> str:
        return " ".join(rng.choice(WORDS, token_count))

    def build_item(index: int) -> dict[str, Any]:
        is_training = index < 3
        passage_length = 20 if is_training else shape.prompt_length - 16
        return {
            "id": index,
            "split": "train" if is_training else "test",
            "question": draw_text(8),
            "parametric": f"north {draw_text(shape.answer_lengths[0] - 1)}".strip(),
            "contextual": f"south {draw_text(shape.answer_lengths[1] - 1)}".strip(),
            "congruent": draw_text(passage_length),
            "conflict": draw_text(passage_length),
        }

    run = {
        "task": "steering",
        "model": get_subject().plan_entry,
        "items": {"path": "items.jsonl"},
        "chat": False,
        "doses": DOSES,
        "eligible": "all",
        "fit": {"where": {"split": "train"}},
    }
    test = {"name": "margin", "measure": "clean_margin"}
    plan = {
        "prereg": 1,
        "runs": {"sweep": run},
        "families": {"any": {"run": "sweep", "tests": [test]}},
    }
    (study / "prereg.yaml").write_text(json.dumps(plan))
    items = (json.dumps(build_item(index)) for index in range(3 + shape.item_count))
    (study / "items.jsonl").write_text("\n".join(items))
    prereg.lock(study)


def _run_sweep(study: Path) -> tuple[float, list[Request]]:
    """Run `study`, and return the seconds after its fit and the edited requests that it read."""
    spy = mock.patch.object(Engine, "read_batch", autospec=True, side_effect=Engine.read_batch)
    with spy as read_batch:
        prereg.run(study)
    entries = History.from_study(study).record.entries
    fit_time = next(entry.time for entry in entries if entry.event.kind == "fit")
    requests = [request for call in read_batch.call_args_list for request in call.args[1]]
    return (entries[-1].time - fit_time).total_seconds(), [r for r in requests if r.edit]


def _assert_same_margins(scores: Any, margins: np.ndarray, shape: Shape) -> None:
    """Require that the two differ only by rounding, which is small beside the edits' effects."""
    errors = np.diff(np.array(scores) / shape.answer_lengths)[:, 0] - margins
    share = np.sqrt(np.mean(errors**2)) / np.std(np.diff(margins))
    assert share < (0.25 if ON_GPU else 1e-3), f"the error is {share:.2g} of the effects"


def _count_operations(model: PreTrainedModel, requests: list[Request]) -> float:
    """Count the matrix products that no sharing avoids: layers above an edit, and the head."""
    depth, head_size = model.config.num_hidden_layers, model.get_output_embeddings().weight.numel()
    layer_size = sum(p.numel() for p in model.base_model.layers[0].parameters() if p.dim() == 2)
    products = sum(len(prompt) * depth * layer_size for prompt in {r.prompt for r in requests})
    for request in requests:
        token_count = 1 + sum(len(answer) - 1 for answer in request.score)
        first_layer = request.edits[0].layers[0]
        products += token_count * ((depth - 1 - first_layer) * layer_size + head_size)
    return 2.0 * products


def _measure_matrix_rate(model: PreTrainedModel) -> float:
    """Return the operations a second of one large product, by the fastest of torch's libraries."""
    size = 16_384 if ON_GPU else 2048
    a, b = torch.randn(2, size, size, device=model.device, dtype=model.dtype)
    products = [lambda: (a @ b.T)[0, 0].item()]
    if not ON_GPU and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    return 2 * size**3 / min(time_job(product, 5)[0] for product in products)
