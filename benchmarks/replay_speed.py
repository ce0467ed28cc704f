"""Replay beside the run that it checks, and the batched reference beside one row at a time."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import prereg
from benchmarks.subject import ON_GPU, generate_prompts, get_subject
from benchmarks.timing import Comparison, time_job
from harness.spec.requests import Edit, Request
from replay.reference import ReferenceBackend
from tests.support import studies

SAMPLE_SIZE = 200


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    yield compare_batching(2000 if ON_GPU else 64)
    if not quick:
        yield compare_with_run()


def compare_batching(row_count: int) -> Comparison:
    """Time steered rows of 32 to 39 tokens, in float32 on both sides."""
    reference = ReferenceBackend(get_subject().load_model().float(), str)
    width = reference.model.config.hidden_size
    edit = Edit((10,), np.random.default_rng(0).standard_normal((1, width), np.float32))
    requests = [
        Request(prompt[: 32 + index % 8], ((7,), (8,)), edit=edit)
        for index, prompt in enumerate(generate_prompts(row_count, 39))
    ]
    reference.read(requests[0])
    seconds, batched = time_job(lambda: reference.read_batch(requests))
    peer_seconds, single = time_job(lambda: [reference.read(request) for request in requests])
    log_probs = ([r.sequences[0].log_prob for r in readings] for readings in (batched, single))
    np.testing.assert_allclose(*log_probs, atol=1e-2)
    return Comparison(f"reference, {row_count:,} rows", seconds, "one row at a time", peer_seconds)


def compare_with_run() -> Comparison:
    """Time the whole audit of the `steering` template, with refits and exact batches."""
    subject = get_subject()

    def use_subject(plan):
        for run in plan["runs"].values():
            run["model"] = subject.plan_entry
            if ON_GPU:  # The random model knows no fact, and has 28 layers.
                run["eligible"] = "all"
        if ON_GPU:
            plan["runs"]["layers"]["blocks"] = {"last": [24, 25, 26, 27]}
            plan["families"]["leave_one_out"]["tests"][0]["minus"] = {"left_out": [25, 26, 27]}

    with tempfile.TemporaryDirectory() as directory:
        study = Path(directory)
        studies.write_template_study(
            study, "steering", {"135M": subject.directory}, edit=use_subject
        )
        prereg.lock(study)
        run_seconds, _ = time_job(lambda: prereg.run(study))
        seconds, audit = time_job(lambda: prereg.verify_ledger(study, replay=SAMPLE_SIZE))
    assert audit.levels["replayed"] == "shown", audit.notes
    note = f"{audit.replay.instances} rows, {audit.replay.refits} refits, 1 exact batch"
    job = f"`--replay {SAMPLE_SIZE}` of the template `steering`"
    return Comparison(job, seconds, "the run itself", run_seconds, 1, note)
