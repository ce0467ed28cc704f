"""Invalid requests, non-finite results and failed allocations."""

import numpy as np
import pytest
import torch

from harness.engine import Engine
from harness.errors import InputError
from harness.spec.requests import Edit, Generation, Request
from harness.spec.sweeps import EditSweep
from tests.harness.engine.architectures import build_model, decode, get_model
from tests.harness.engine.readings import BOTH_PATHS, ONES, build_engine


@pytest.mark.parametrize(
    ("build_invalid", "message"),
    [
        (lambda: Edit((1,), ONES, operation="subtract"), "`operation` must be one of"),
        (lambda: Edit((1,), ONES, positions="first"), "`positions` must be one of"),
        (lambda: Edit((1, 1), ONES), "must be distinct"),
        (lambda: Edit((1, 2), ONES), r"shape \(2, width\), got \(1, 32\)"),
        (lambda: Generation(0), "`max_tokens`"),
        (lambda: Generation(1, temperature=-1), "`temperature`"),
        (lambda: Generation(1, top_p=0), "`top_p`"),
        (lambda: Request((0, 5), edit=Edit((1,), ONES, positions=(2,))), "from -2 to 1"),
        (lambda: Request((0, 5), edit=Edit((1,), ONES, positions=(1, -1))), "distinct"),
        (lambda: Request((0, 5), capture=(1,), capture_positions="all"), "exactly one"),
        (lambda: Request((0, 5), edit=Edit((4,), ONES)), r"from 0 to 3, got \(4,\)"),
        (lambda: Request((0, 5), edit=Edit((1,), ONES[:, :5])), "width of 32, got 5"),
    ],
)
def test_invalid_request_is_refused(llama_engine, build_invalid, message):
    with pytest.raises(InputError, match=message):
        llama_engine.read([build_invalid()])


@pytest.fixture(scope="module")
def llama_engine():
    return build_engine(get_model("llama"))


def test_sweep_position_outside_its_prompt_is_refused(llama_engine):
    edits = [Edit((1,), ONES, positions=(2,))]
    sweep = EditSweep(Request((0, 5), ((7, 8),)), edits, np.array([0]), np.array([1.0]))
    with pytest.raises(InputError, match="from -2 to 1"):
        llama_engine.read_sweeps([sweep])


@BOTH_PATHS
@pytest.mark.parametrize(
    "fields",
    [
        {"score": ((7,),)},
        {"generate": Generation(3)},
        {"generate": Generation(3, marker=(7,), temperature=1, top_p=0.5)},
        {"capture": (2,)},
        {"distribution": True},
    ],
)
def test_non_finite_result_is_refused(path, fields):
    requests = [Request((0, 5), edit=Edit((1,), ONES * value), **fields) for value in (1, np.inf)]
    with pytest.raises(InputError, match="NaN or infinite"):
        build_engine(get_model("llama"), path).read(requests)


def test_nan_weight_is_refused_by_the_self_check():
    model = build_model("llama")
    model.model.layers[0].mlp.down_proj.weight[0, 0] = torch.nan
    with pytest.raises(InputError, match="NaN or infinite logit"):
        Engine(model, decode)


def test_failed_allocation_gets_a_clear_error_and_the_engine_recovers(llama_engine):
    requests = [Request((0, 5, 6), ((7, 8),))]
    expected = llama_engine.read(requests)[0].sequences[0].table
    mlp = llama_engine.model.model.layers[2].mlp
    with (
        mlp.register_forward_pre_hook(lambda module, args: args[0].new_empty(2**58)),
        pytest.raises(InputError, match=r"ran out of memory .* up to 5 tokens"),
    ):
        llama_engine.read(requests)
    np.testing.assert_array_equal(llama_engine.read(requests)[0].sequences[0].table, expected)
