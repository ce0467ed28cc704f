"""The self-check: which models fall back to which path, and which are refused."""

import pytest
import torch

from harness.engine import Engine, tree_attention
from harness.errors import InputError
from harness.spec.requests import Edit, Generation, Request
from tests.harness.engine.architectures import ARCHITECTURES, build_model, decode, get_model
from tests.harness.engine.readings import ONES, assert_matches_reference, build_engine

LLAMA4 = {"intermediate_size_mlp": 16, "num_local_experts": 2}
REQUESTS = [
    Request(tuple(range(3, length)), ((4, 5),), Generation(3), Edit((1,), ONES, positions="all"))
    for length in (8, 10, 40)
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ["gpt_neox", "gemma4_text/shared_keys", "gpt_oss"])
def test_rounding_does_not_fail_the_check(architecture, dtype):
    assert Engine(get_model(architecture, dtype), decode).reason is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wrong_tree_attention_falls_back(monkeypatch, dtype):
    monkeypatch.setattr(tree_attention, "build_mask", lambda mask, dtype: 0 * mask.to(dtype))
    engine = Engine(get_model("llama", dtype), decode)
    assert engine.path == "plain"
    assert "logits differ" in engine.reason


def test_model_with_convolution_layers_falls_back():
    model = build_model("lfm2", layer_types=["conv", "full_attention"] * 2)
    engine = Engine(model, decode)
    assert "layer 0 does not call" in engine.reason
    assert_matches_reference(engine, REQUESTS)


def test_model_that_ignores_padding_reads_one_sequence_at_a_time():
    model = build_model("llama")
    model.model.register_forward_pre_hook(
        lambda module, args, kwargs: (
            args,
            kwargs | {"attention_mask": None, "position_ids": None},
        ),
        with_kwargs=True,
    )
    engine = Engine(model, decode)
    assert "and so did padded batches" in engine.reason
    assert_matches_reference(engine, REQUESTS)


@pytest.mark.parametrize(
    ("model_type", "settings", "max_length"),
    [
        ("phi3", ARCHITECTURES["phi3"], 24),
        # Its layers apply the window through the mask alone, and the check is too short to see it.
        (
            "llama4_text",
            LLAMA4 | {"attention_chunk_size": 20, "attn_temperature_tuning": False},
            20,
        ),
    ],
)
def test_sequences_beyond_a_length_dependent_setting_leave_the_tree(
    model_type, settings, max_length
):
    engine = Engine(build_model(model_type, **settings), decode)
    assert (engine.path, engine.paths.max_tree_length) == ("shared-prefix", max_length)
    assert_matches_reference(engine, REQUESTS)


def test_model_that_scales_queries_by_row_falls_back():
    engine = Engine(build_model("llama4_text", floor_scale=20, attn_scale=2.0, **LLAMA4), decode)
    assert "by their row" in engine.reason
    assert_matches_reference(engine, REQUESTS)


def test_bidirectional_model_is_refused():
    with pytest.raises(InputError, match="is not causal"):
        Engine(build_model("llama", is_causal=False), decode)


def test_model_that_no_path_reproduces_is_refused():
    model = build_model("llama")
    # A term that grows with the input's length differs between cached decoding and a whole pass.
    model.model.norm.register_forward_hook(lambda module, args, output: output + output.shape[1])
    with pytest.raises(InputError, match="even one sequence at a time"):
        Engine(model, decode)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_plain_generation_applies_a_window_only_if_the_forward_pass_does(architecture):
    model, prompt = build_model(architecture, sliding_window=16), tuple(range(3, 40))
    engine = build_engine(model, "plain")
    requests = [Request(ids, generate=Generation(4)) for ids in (prompt, prompt[:20])]
    for request, reading in zip(requests, engine.read(requests), strict=True):
        (tokens,) = reading.sequences
        logits = model(torch.tensor([request.prompt + tokens.ids]), use_cache=False).logits
        expected = logits[0, -5:-1].log_softmax(1).max(1).values.tolist()
        assert tokens.log_probs == pytest.approx(expected, abs=3e-4)
