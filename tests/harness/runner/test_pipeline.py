"""Runs through `prereg.run`: the array path, interruptions, older attempts and global state."""

import gc
import itertools
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import transformers
from huggingface_hub.utils import are_progress_bars_disabled

import prereg
from harness.engine import Engine
from harness.runner.pipeline import PartBuffer
from harness.tasks.steering.sweep import Steering
from tests.support import studies

HALF_RUN_STUDY = Path(__file__).parents[2] / "fixtures/format-1/half-run-chat.zip"


def read_ledger(study, stage, table):
    paths = sorted(study.glob(f"record/attempts/*/{stage}/{table}-*.parquet"))
    return pd.concat(map(pd.read_parquet, paths), ignore_index=True)


def test_the_array_path_writes_the_ledger_of_the_row_path(tmp_path, tiny_model):
    """Batches split items, and the arm pc2 has rows without requests, since two items fit it."""
    settings = {
        "arms": {"pc1": 1, "pc2": 1, "radial": 1, "isotropic": 1},
        "doses": [-1, 0, 2],
        "endpoints": ["margin", "choice", "preservation"],
        "fit": {"where": {"id": ["capital-1", "capital-2"]}},
        "batch_rows": 35,
    }
    for name in ("arrays", "rows"):
        plan = studies.write_steering_study(tmp_path / name, tiny_model, 6, **settings)
        del plan["runs"]["control"]["items"]["cluster"]
        studies.write_plan(tmp_path / name, plan | {"gates": {}})
    studies.lock_and_run_study(tmp_path / "arrays")
    list_stages = Steering.stages

    def list_row_stages(task):
        return [replace(stage, sweep=None) for stage in list_stages(task)]

    with mock.patch.object(Steering, "stages", list_row_stages):
        studies.lock_and_run_study(tmp_path / "rows")
    for stage, table in itertools.product(("sweep", "preservation"), ("instances", "tokens")):
        actual, expected = (read_ledger(tmp_path / n, stage, table) for n in ("arrays", "rows"))
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    assert set(read_ledger(tmp_path / "arrays", "preservation", "instances").requests) == {0, 2}
    assert prereg.verify_ledger(tmp_path / "rows").levels["consistent"] == "shown"


def write_benchmark_study(study, model):
    items = [{"id": n, "question": f"Item {n}?", "answer": "is"} for n in range(4)]
    studies.write_lines(study / "items.jsonl", items)
    run = {"task": "benchmark", "model": {"name": str(model)}, "items": {"path": "items.jsonl"}}
    studies.write_single_run_plan(study, run | {"max_tokens": 2, "batch_rows": 1}, "correct")


def test_a_failed_batch_loses_none_of_the_finished_ones(tmp_path, tiny_model):
    write_benchmark_study(tmp_path, tiny_model)
    prereg.lock(tmp_path)
    read = Engine.read

    def fail_on_last_item(engine, requests):
        if "Item 3?" in engine.decode(requests[0].prompt):
            raise prereg.InputError("out of memory")
        return read(engine, requests)

    with (
        mock.patch.object(Engine, "read", fail_on_last_item),
        mock.patch("harness.runner.batches._get_batch_size", return_value=1),
        mock.patch.object(PartBuffer, "is_due", return_value=False),
        pytest.raises(prereg.InputError, match="out of memory"),
    ):
        prereg.run(tmp_path)
    assert read_ledger(tmp_path, "answers", "instances").row.tolist() == [0, 1, 2]


def test_a_format_1_attempt_resumes_with_its_own_prompts(tmp_path):
    """The fixture has padded fields, an unfilled slot, and text before an assistant's answer."""
    shutil.unpack_archive(HALF_RUN_STUDY, tmp_path)
    expected = pd.read_csv(tmp_path / "expected.csv")
    prereg.run(tmp_path)
    assert prereg.rows(tmp_path).log_prob.tolist() == pytest.approx(expected.log_prob, abs=1e-4)
    assert [gate.standing for gate in prereg.verdict(tmp_path).gates] == ["confirmatory"]
    audit = prereg.verify_ledger(tmp_path, replay="all")
    assert (audit.levels["consistent"], audit.levels["replayed"]) == ("shown", "not_checked")

    prereg.run(tmp_path, run="quiz", replace="Use the corrected prompts.")
    first, second = (
        set(pd.read_parquet(sorted(attempt.glob("answers/instances-*"))).prompt_sha256)
        for attempt in sorted(tmp_path.glob("record/attempts/*"))
    )
    assert first.isdisjoint(second)


def test_a_run_leaves_no_global_state_changed(tmp_path, tiny_model):
    def read_global_state():
        logging = transformers.logging
        hook = logging.set_tqdm_hook(None)
        logging.set_tqdm_hook(hook)
        progress_bars = logging.is_progress_bar_enabled(), are_progress_bars_disabled()
        return logging.get_verbosity(), hook, progress_bars, gc.get_threshold()

    write_benchmark_study(tmp_path, tiny_model)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.enable_progress_bar()
    transformers.logging.set_verbosity_info()
    try:
        expected = read_global_state()
        prereg.check(tmp_path)
        prereg.verify_ledger(studies.lock_and_run_study(tmp_path), replay=2)
        assert read_global_state() == expected
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.disable_progress_bar()
