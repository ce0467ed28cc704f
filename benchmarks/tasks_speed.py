"""Each small template through `prereg.run`, beside the same run on padded transformers batches.

The peer is the engine's plain path with torch's own kernels: the model's `forward` and `generate`
on batches sorted by length, with equal requests read once.
"""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import prereg
from benchmarks.timing import Comparison, time_job
from harness.engine import kernels, path_selection
from harness.engine.staged_model import UnsupportedModelError

TEMPLATES = ("exposure", "choice", "long-form", "transfer")
REPLAYED_ROWS = 40


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    for template in TEMPLATES[:1] if quick else TEMPLATES:
        with tempfile.TemporaryDirectory() as directory:
            study, peer_study = Path(directory, "engine"), Path(directory, "peer")
            prereg.init(study, template=template)
            prereg.lock(study)
            shutil.copytree(study, peer_study)
            seconds, _ = time_job(partial(prereg.run, study))
            with (
                mock.patch.object(
                    path_selection,
                    "StagedModel",
                    side_effect=UnsupportedModelError("it is the peer"),
                ),
                mock.patch.object(
                    kernels, "select_float32_kernel", return_value=kernels.build_default
                ),
            ):
                peer_seconds, _ = time_job(partial(prereg.run, peer_study))
            actual, expected = (
                np.array([cell.estimate for cell in prereg.verdict(path).cells], float)
                for path in (study, peer_study)
            )
            np.testing.assert_allclose(actual, expected, atol=5e-3)
            note = ""
            if not quick:
                replay = partial(prereg.verify_ledger, study, replay=REPLAYED_ROWS)
                note = f"replay of {REPLAYED_ROWS} rows and the fits: {time_job(replay)[0]:.0f} s"
            job = f"template `{template}`"
            yield Comparison(job, seconds, "batched transformers", peer_seconds, 2, note)
