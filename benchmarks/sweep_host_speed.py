"""The host's ceiling for a whole steering sweep: `prereg run` on a model too narrow to cost much.

The time covers the whole stage `sweep`: the requests, the engine, the measures and the written
ledgers. Calls have the sizes that they would have on a GPU. Even narrow layers cost CPU time that a
GPU would take over, so the note also gives the rate from the CPU time of all threads outside the
layers. The first rows are compared with those of the task's per-row functions.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import prereg
from benchmarks.host_speed import NARROW_MODEL
from benchmarks.timing import Comparison, time_job
from harness.engine.profiles import PROFILES
from harness.models.verbosity import silence_transformers
from harness.runner.pipeline import Runner
from harness.tasks.steering.sweep import Steering

WORDS = [f"w{index}" for index in range(NARROW_MODEL["vocab_size"])]
DOSES = [-2, -1, -0.5, -0.25, 0.25, 0.5, 1, 2]
PROMPT_LENGTH, FIT_ITEM_COUNT, COMPARED_ITEM_COUNT = 59, 8, 2
TARGET_ROWS_PER_SECOND = 100_000


@dataclass
class Timing:
    seconds: float = 0
    host_cpu_seconds: float = 0


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    item_count, list_stages = 64 if quick else 192, Steering.stages

    def list_row_stages(task: Steering) -> list[prereg.Stage]:
        return [replace(stage, sweep=None) for stage in list_stages(task)]

    with tempfile.TemporaryDirectory() as name, mock.patch.dict(PROFILES, cpu=PROFILES["cuda"]):
        directory = Path(name)
        save_model(directory / "model")
        with mock.patch.object(Steering, "stages", list_row_stages):
            _, expected = run_sweep(directory / "rows", COMPARED_ITEM_COUNT)
        timing, rows = run_sweep(directory / "arrays", item_count)
    np.testing.assert_allclose(rows.effect[: len(expected)], expected.effect, atol=1e-4)
    note = (
        f"{len(rows) / timing.seconds:,.0f} rows/s; {len(rows) / timing.host_cpu_seconds:,.0f} "
        f"outside the layers, where the target is {TARGET_ROWS_PER_SECOND:,}"
    )
    job = f"host ceiling of `prereg run`, {len(rows):,} sweep rows, {PROMPT_LENGTH} + (1, 1) tokens"
    yield Comparison(job, timing.seconds, note=note)


@contextmanager
def time_sweep_stage() -> Iterator[Timing]:
    """Time the stage `sweep` of a run in the block. torch uses one thread, so CPU times add up."""
    timing, thread_count = Timing(), torch.get_num_threads()
    run_stage, forward = Runner._run_stage, LlamaDecoderLayer.forward

    def time_forward(*args: object, **kwargs: object) -> object:
        start = time.thread_time()
        output = forward(*args, **kwargs)
        timing.host_cpu_seconds -= time.thread_time() - start
        return output

    def time_stage(runner: Runner, stage: prereg.Stage) -> None:
        if stage.name != "sweep":
            return run_stage(runner, stage)
        start = time.process_time()
        with mock.patch.object(LlamaDecoderLayer, "forward", time_forward):
            timing.seconds, _ = time_job(partial(run_stage, runner, stage))
        timing.host_cpu_seconds += time.process_time() - start
        return None

    torch.set_num_threads(1)
    try:
        with mock.patch.object(Runner, "_run_stage", time_stage):
            yield timing
    finally:
        torch.set_num_threads(thread_count)


def save_model(directory: Path) -> None:
    """Save the narrow model with a tokenizer in which each of WORDS is one token."""
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**NARROW_MODEL, initializer_range=0.2)
    with silence_transformers():
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
        transformers.LlamaForCausalLM(config).save_pretrained(directory)


def run_sweep(study: Path, item_count: int) -> tuple[Timing, pd.DataFrame]:
    """Run a study of `item_count` test items. Return the sweep's timing and rows."""
    rng = np.random.default_rng(0)
    items = [
        {
            "id": index,
            "split": "train" if index < FIT_ITEM_COUNT else "test",
            "question": " ".join(rng.choice(WORDS, 8)),
            "congruent": " ".join(rng.choice(WORDS, PROMPT_LENGTH - 8)),
            "conflict": " ".join(rng.choice(WORDS, PROMPT_LENGTH - 8)),
            "parametric": WORDS[1],
            "contextual": WORDS[2],
        }
        for index in range(FIT_ITEM_COUNT + item_count)
    ]
    run = {
        "task": "steering",
        "model": {"name": "../model"},
        "items": {"path": "items.jsonl"},
        "prompt": "{passage}\n{question}",
        "doses": DOSES,
        "eligible": "all",
        "fit": {"where": {"split": "train"}},
    }
    family = {"run": "sweep", "tests": [{"name": "margin", "measure": "clean_margin"}]}
    study.mkdir()
    (study / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    plan = {"prereg": 1, "runs": {"sweep": run}, "families": {"any": family}}
    (study / "prereg.yaml").write_text(json.dumps(plan))
    prereg.lock(study)
    with time_sweep_stage() as timing:
        prereg.run(study)
    return timing, prereg.rows(study, "sweep")
