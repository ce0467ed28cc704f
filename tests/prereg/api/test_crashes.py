"""A crash loses no finished part, and leaves no record that is wrongly valid."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from multiprocessing import get_context
from unittest import mock

import pandas as pd
import psutil
import pytest
from filelock import FileLock

import prereg
from harness.engine import dispatch
from harness.engine.profiles import PROFILES
from harness.runner import pipeline
from ledgers.writer import acquire_writer
from prereg.study.history import History
from tests.support import studies
from tests.support.docs_examples import run_command


@pytest.fixture(scope="module")
def locked(tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("locked")
    studies.write_steering_study(directory, tiny_model, 24, batch_rows=12)
    prereg.lock(directory)
    return directory


@pytest.fixture(scope="module")
def uninterrupted(locked, tmp_path_factory):
    directory = shutil.copytree(locked, tmp_path_factory.mktemp("unbroken") / "study")
    prereg.run(directory)
    return directory


@pytest.fixture
def study(locked, tmp_path):
    return shutil.copytree(locked, tmp_path / "study")


def list_journalled_files(study):
    """Opening the record checks it. An unfinished run may claim nothing."""
    history = History.from_study(study)
    if not any(attempt.state == "sealed" for attempt in history.record.attempts):
        assert studies.get_gate_verdicts(study) == {("steers",): "not_run"}
    return history.record.files.items()


def assert_same(study, uninterrupted):
    pd.testing.assert_frame_equal(
        prereg.rows(study), prereg.rows(uninterrupted), check_exact=True, check_categorical=False
    )
    assert prereg.verdict(study).cells == prereg.verdict(uninterrupted).cells
    assert [gate.standing for gate in prereg.verdict(study).gates] == ["confirmatory"]
    assert prereg.verify_ledger(study).exit_status == 0


def run_until_killed(study, kill_index):
    """SIGKILL at one of the process's renames and syncs, where a record is most exposed."""
    calls = itertools.count()

    def wrap_with_kill(call):
        def call_or_kill(*arguments):
            if next(calls) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments)

        return call_or_kill

    os.fsync, os.replace, pipeline.MAX_PART_SECONDS = (
        wrap_with_kill(os.fsync),
        wrap_with_kill(os.replace),
        0,
    )
    prereg.run(study)


def test_kill_9_at_random_moments(study, uninterrupted):
    processes, rng, saved_files = get_context("forkserver"), random.Random(0), {}.items()
    processes.set_forkserver_preload(
        [
            "harness.engine",
            "transformers.models.llama.modeling_llama",
            "prereg.api.run",
            __name__,
            "transformers.models.auto.tokenization_auto",
        ]
    )
    for _ in range(8):
        process = processes.Process(target=run_until_killed, args=(study, rng.randrange(45)))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert saved_files <= list_journalled_files(study)
        saved_files = list_journalled_files(study)
    assert sum("instances-" in name for name, _ in saved_files) > 5
    prereg.run(study)
    assert saved_files <= list_journalled_files(study)
    assert_same(study, uninterrupted)


def test_a_full_disk(study, uninterrupted):
    sync, saved_files = os.fsync, {}.items()
    for allowed_sync_count in (0, 3, 9, 14, 22):
        calls = itertools.count()

        def sync_or_fail(descriptor, calls=calls, allowed_sync_count=allowed_sync_count):
            if next(calls) >= allowed_sync_count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        with mock.patch("os.fsync", sync_or_fail):
            status, _, message = run_command(f"prereg run {study}")
        assert (status, "No space left" in message) == (2, True)
        assert saved_files <= list_journalled_files(study)
        saved_files = list_journalled_files(study)
    prereg.run(study)
    assert_same(study, uninterrupted)


def test_batches_read_together_as_on_a_gpu_resume_to_the_same_rows(
    study, uninterrupted, monkeypatch
):
    for device_type, profile in PROFILES.items():
        monkeypatch.setitem(PROFILES, device_type, replace(profile, batches_at_once=3))
    monkeypatch.setattr(pipeline, "MAX_PART_SECONDS", 0)
    prereg.run(together := shutil.copytree(study, study.with_name("together")))
    read, calls = dispatch.Engine.read_batch, itertools.count(1)

    def read_or_interrupt(engine, requests):
        if next(calls) % 4 == 0:
            raise KeyboardInterrupt
        return read(engine, requests)

    with mock.patch.object(dispatch.Engine, "read_batch", read_or_interrupt):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                prereg.run(study)
    prereg.run(study)
    assert_same(study, together)
    spans = [
        span for entry in History.from_study(study).record.entries for span in entry.event.spans
    ]
    assert {span.start % 36 for span in spans if span.stage == "sweep"} == {0}
    assert prereg.rows(study).margin.tolist() == pytest.approx(
        prereg.rows(uninterrupted).margin, abs=1e-4
    )


def test_a_run_leaves_only_its_progress_on_standard_error(study):
    process = studies.run_command("prereg", "run", study)
    assert process.returncode == 0
    assert {line.partition(":")[0] for line in process.stderr.splitlines()} == {"control"}


def test_a_second_writer_is_refused(study, uninterrupted):
    stale = History.from_study(study)
    with (
        acquire_writer(History.from_study(study).record),
        pytest.raises(prereg.RecordError, match="is writing"),
    ):
        prereg.run(study)
    prereg.run(study)
    with pytest.raises(prereg.RecordError, match="has just written"), acquire_writer(stale.record):
        pass
    assert_same(study, uninterrupted)


def test_a_run_does_not_resume_on_other_weights(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    studies.write_steering_study(tmp_path, model)
    prereg.lock(tmp_path)
    with (
        mock.patch.object(pipeline.Runner, "_commit", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        prereg.run(tmp_path)
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(prereg.RecordError, match=r"model\.safetensors"):
        prereg.run(tmp_path)


def launch_ranks(study, count):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*launcher, f"--nproc-per-node={count}", "-m", "prereg", "run", study]
    return subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def test_ranks_give_the_rows_of_one_process_and_resume_after_one_is_killed(study, uninterrupted):
    with launch_ranks(study, 2) as launcher:
        while not list(study.glob("record/attempts/*/sweep/instances-*")):
            assert launcher.poll() is None
            time.sleep(0.002)
        # While the turn is held here, no rank can finish.
        with FileLock(study / "record/.turn"):
            psutil.Process(launcher.pid).children()[-1].kill()
    assert launcher.returncode != 0
    assert prereg.status(study).attempts[0].state == "open"
    assert launch_ranks(study, 3).wait() == 0
    assert_same(study, uninterrupted)
