"""The reference backend against transformers' own outputs and against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from harness.models.loading import load_model
from harness.spec.requests import Edit, Generation, Request
from replay.reference import ReferenceBackend
from tests.support.tiny_models import build_tiny_tokenizer, save_tiny_model

PROMPT = (0, 40, 41, 42)
VECTOR = np.random.default_rng(0).standard_normal((1, 32), dtype=np.float32)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    model = load_model(save_tiny_model(tmp_path_factory.mktemp("m"), layers=3), "causal", "float32")
    return ReferenceBackend(model.cpu(), build_tiny_tokenizer().decode)


def test_scores_and_states_are_the_models_own(reference):
    request = Request(PROMPT, ((7, 8, 9),), watch=(11,), capture=(1, 2), distribution=True)
    reading = reference.read(request)
    ids, labels = torch.tensor([[*PROMPT, 7, 8, 9]]), torch.tensor([[-100] * 4 + [7, 8, 9]])
    output = reference.model(input_ids=ids, labels=labels, output_hidden_states=True)
    (tokens,), logits = reading.sequences, output.logits[0, 3:-1]
    assert tokens.mean_log_prob == pytest.approx(-output.loss.item(), abs=1e-5)
    assert tokens.top_ids == tuple(logits.argmax(1).tolist())
    np.testing.assert_allclose(tokens.table[:, [4, 3]], logits.sort().values[:, -2:], **CLOSE)
    np.testing.assert_allclose(tokens.watched[:, 0], logits[:, 11], **CLOSE)
    np.testing.assert_allclose(reading.arrays["distribution"], logits[0].log_softmax(0), **CLOSE)
    middle, last = reading.arrays["states"]
    np.testing.assert_allclose(middle, output.hidden_states[2][0, 3], **CLOSE)
    normed = reference.model.model.norm(torch.tensor(last))
    np.testing.assert_allclose(normed, output.hidden_states[3][0, 3], **CLOSE)


@pytest.mark.parametrize(
    ("positions", "indices"),
    [
        ("last", [3]),
        ("prompt", [0, 1, 2, 3]),
        ("generated", [4, 5]),
        ("all", [0, 1, 2, 3, 4, 5]),
        ((-2, 1), [2, 1]),
    ],
)
@pytest.mark.parametrize("operation", ["add", "project", "replace"])
def test_an_edit_changes_only_its_positions(reference, operation, positions, indices):
    unedited = Request(PROMPT, ((7, 8),), capture=(1,), capture_positions="all")
    edited = replace(unedited, edit=Edit((1,), VECTOR, 0.5, operation, positions))
    (before,), (after,) = (r.arrays["states"] for r in reference.read_batch([unedited, edited]))
    expected, vector = before.copy(), VECTOR[0]
    for index in indices:
        expected[index] += (
            0.5
            * {
                "add": vector,
                "project": -vector * (before[index] @ vector) / (vector @ vector),
                "replace": vector - before[index],
            }[operation]
        )
    np.testing.assert_allclose(after, expected, **CLOSE)
    selected = reference.read(replace(edited, capture_positions=positions)).arrays["states"]
    np.testing.assert_allclose(selected.reshape(-1, 32), expected[indices], **CLOSE)


def test_several_edits_apply_in_order_with_a_vector_for_each_position(reference):
    vectors = np.stack([VECTOR, -VECTOR], axis=1)
    edits = Edit((1,), vectors, 1, "replace", (1, -1)), Edit((1,), VECTOR, 2)
    request = Request(PROMPT, edit=edits, capture=(1,), capture_positions=(1, 3))
    np.testing.assert_allclose(
        reference.read(request).arrays["states"][0], [VECTOR[0]] * 2, **CLOSE
    )


def test_the_gradient_predicts_a_small_edit(reference):
    def compute_contrast(scale):
        request = Request(PROMPT, ((7,),), watch=(7, 8), edit=Edit((0,), VECTOR, scale))
        a, b = reference.read(request).sequences[0].watched[0]
        return a - b

    requests = [Request(PROMPT, capture=(0, 1), gradient=pair) for pair in ((9, 5), (7, 8))]
    gradient = reference.read_batch(requests)[1].arrays["gradient"]
    slope = (compute_contrast(0.01) - compute_contrast(-0.01)) / 0.02
    assert gradient[0] @ VECTOR[0] == pytest.approx(slope, rel=0.01)


def test_decoding_is_greedy_by_default(reference):
    (tokens,) = reference.read(Request(PROMPT, generate=Generation(6))).sequences
    ids = reference.model.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)
    assert tokens.ids == tokens.top_ids == tuple(ids[0, 4:].tolist())
    assert (tokens.stop, tokens.text) == ("length", reference.decode(tokens.ids))


def test_a_batch_gives_each_request_its_own_reading(reference):
    requests = [
        Request(
            (*PROMPT, *range(50, 50 + index % 3)),
            ((7,), (8,), (9, 10)),
            Generation(3 + index % 4, temperature=index % 2, top_p=0.9, seed=index),
            Edit((index % 2,), VECTOR, index, positions=("all", "last", "generated")[index % 3]),
            capture=(index % 3,),
        )
        for index in range(12)
    ]
    for request, batched in zip(requests, reference.read_batch(requests), strict=True):
        single = reference.read(request)
        # The shortfall comes from a pass without a cache, so it checks the decoding loop.
        assert batched.sequences[-1].shortfall == 0
        np.testing.assert_allclose(batched.arrays["states"], single.arrays["states"], **CLOSE)
        for actual, expected in zip(batched.sequences, single.sequences, strict=True):
            np.testing.assert_allclose(actual.table, expected.table, **CLOSE)


def test_forced_ids_are_scored_and_the_marker_is_read_before_the_stop(reference):
    request = Request(PROMPT, generate=Generation(9, stop_tokens=(1,), marker=(80, 81)))
    response, marker = reference.read(request, generated=(70, 71, 1)).sequences
    scored = reference.read(Request(PROMPT, ((70, 71, 1), (70, 71, 80, 81)))).sequences
    assert (response.stop, response.text) == ("token", reference.decode((70, 71)))
    np.testing.assert_array_equal(response.table, scored[0].table)
    np.testing.assert_array_equal(marker.table, scored[1].table[2:])
    assert 2 * response.shortfall == pytest.approx(
        (response.table[:, 3] - response.table[:, 1]).max()
    )
