import numpy as np

from replay.comparison import TOLERANCE_CAPS, compute_relative_error
from tests.support.studies import get_shared_path, read_lines


def test_one_run_on_two_gpus_is_within_the_tolerance():
    def read_log_likelihoods(gpu):
        logs = sorted(get_shared_path(f"lm-eval/qwen3-8b-{gpu}").glob("samples_*_[bd]e*"))
        return np.array(
            [[float(r[0][0]) for r in row["resps"]] for log in logs for row in read_lines(log)]
        )

    h100, l40s = read_log_likelihoods("h100"), read_log_likelihoods("l40s")
    assert np.abs(h100 - l40s).max() == 0.71875
    assert (
        0.05
        < max(map(compute_relative_error, h100, l40s, strict=True))
        < TOLERANCE_CAPS["bfloat16"]
    )
