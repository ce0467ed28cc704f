"""The host's ceiling: the engine on a 28-layer model that is too narrow to cost much.

A GPU would do the model's own arithmetic, so each note also gives the figure for the work around
the model alone. Calls have the sizes that they would have on a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.timing import Comparison, time_job
from harness.engine import Engine, decoding_step, logits
from harness.engine.profiles import PROFILES
from harness.engine.staged_model import StagedModel
from harness.engine.tree_attention import TreeAttention
from harness.spec.requests import Edit, Generation, Request
from harness.spec.sweeps import EditSweep

NARROW_MODEL = {
    "vocab_size": 128,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 28,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
BLOCKS, ARM_COUNT, DOSES = ((7, 8, 9), (13, 14, 15), (19, 20, 21)), 43, np.linspace(-2, 2, 8)
# The prompt's length, the answers' lengths and the item count.
SWEEP_SHAPES = ((59, (1, 1), 16), (64, (2, 6), 8))
SEQUENCE_COUNT, STEP_COUNTS = 1300, (4, 28)


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    torch.manual_seed(0)
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**NARROW_MODEL))
    engine, rng = Engine(model.eval().requires_grad_(False), str), np.random.default_rng(0)

    def draw_tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.integers(NARROW_MODEL["vocab_size"], size=count).tolist())

    vectors = rng.standard_normal((ARM_COUNT, 3, NARROW_MODEL["hidden_size"]), np.float32)
    edits = [Edit(block, arm) for block in BLOCKS for arm in vectors]
    variants = np.repeat(np.arange(len(edits)), len(DOSES)), np.tile(DOSES, len(edits))
    with mock.patch.dict(PROFILES, cpu=PROFILES["cuda"]):
        for prompt_length, answer_lengths, item_count in SWEEP_SHAPES:
            sweeps = [
                EditSweep(
                    Request(draw_tokens(prompt_length), tuple(map(draw_tokens, answer_lengths))),
                    edits,
                    *variants,
                )
                for _ in range(item_count)
            ]
            seconds, host_seconds = _time_host(partial(engine.read_sweeps, sweeps))
            row_count = sum(map(len, sweeps))
            job = (
                f"host ceiling, {row_count:,} sweep rows, {prompt_length} + {answer_lengths} tokens"
            )
            note = (
                f"{row_count / seconds:,.0f} rows/s; "
                f"{row_count / host_seconds:,.0f} around the model"
            )
            yield Comparison(job, seconds, note=note)

        prompts = [draw_tokens(8) for _ in range(SEQUENCE_COUNT)]
        timings = []
        for step_count in STEP_COUNTS:
            generation = Generation(step_count, stop_tokens=(NARROW_MODEL["vocab_size"],))
            requests = [Request(prompt, generate=generation) for prompt in prompts]
            timings.append(_time_host(partial(engine.read, requests)))
        # The difference of the two runs leaves out the work that is done once for each request.
        seconds, host_seconds = np.diff(timings, axis=0)[0] / np.diff(STEP_COUNTS)
        job = f"host ceiling, one decoding step of {SEQUENCE_COUNT:,} sequences"
        yield Comparison(job, seconds, note=f"{1000 * host_seconds:.2f} ms around the model")


def _time_host(job: Callable[[], object]) -> tuple[float, float]:
    """Return the least seconds of three calls of `job`, and the least around the model.

    The model is the calls of its `forward` and its layers, and the reduction of its logits. The
    tree's attention masks are built within the layers, and count as work around them.
    """
    model_seconds: list[float] = []

    def add_timer(owner: object, name: str, sign: int = 1) -> AbstractContextManager[object]:
        function = getattr(owner, name)

        def time_call(*args: object, **kwargs: object) -> object:
            seconds, result = time_job(partial(function, *args, **kwargs))
            model_seconds.append(sign * seconds)
            return result

        return mock.patch.object(owner, name, time_call)

    timings = []
    with (
        add_timer(StagedModel, "run_layer"),
        add_timer(StagedModel, "run_model"),
        add_timer(logits, "summarize_logits"),
        add_timer(decoding_step, "summarize_logits"),
        add_timer(TreeAttention, "_build_tiles", sign=-1),
    ):
        for _ in range(3):
            model_seconds.clear()
            seconds, _ = time_job(job)
            timings.append((seconds, seconds - sum(model_seconds)))
    seconds, host_seconds = np.min(timings, axis=0)
    return seconds, host_seconds
