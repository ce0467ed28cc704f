"""Every architecture, operation and kind of position, against plain hooks on one sequence."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from harness.engine import Engine
from harness.spec.requests import OPERATIONS, Edit, Generation, Request
from replay.reference import ReferenceBackend
from tests.harness.engine.architectures import ARCHITECTURES, WIDTH, decode, get_model

PROMPTS = ((0, 5, 6, 7, 8, 9, 10, 11), (0, 5, 6, 7, 20, 21))
POSITIONS = ("last", "prompt", "generated", "all", (1, -2))
LAYERS, CAPTURED, WATCHED = (1, 2), (0, 2, 3), (3, 100, 359)


def list_positions(positions, prompt_length, length):
    named = {
        "last": [prompt_length - 1],
        "prompt": range(prompt_length),
        "generated": range(prompt_length, length),
        "all": range(length),
    }
    return list(named[positions]) if positions in named else [p % prompt_length for p in positions]


@torch.no_grad()
def run_with_hooks(model, request, continuation):
    """Return the logits that predict `continuation`, and the captured states."""
    prompt_length, length = len(request.prompt), len(request.prompt) + len(continuation)
    edit, outputs = request.edit, []

    def edit_output(layer, module, args, output):
        if layer in edit.layers:
            vector = torch.tensor(edit.vectors[edit.layers.index(layer)])
            for position in list_positions(edit.positions, prompt_length, length):
                state = output[0, position]
                if edit.operation == "add":
                    state += edit.scale * vector
                elif edit.operation == "project":
                    state -= edit.scale * (state @ vector) / (vector @ vector) * vector
                else:
                    state += edit.scale * (vector - state)
        outputs.append(output[0].clone())

    layers = model.base_model.h if hasattr(model.base_model, "h") else model.base_model.layers
    hooks = [layer.register_forward_hook(partial(edit_output, i)) for i, layer in enumerate(layers)]
    logits = model(torch.tensor([request.prompt + continuation]), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    positions = list_positions(request.capture_positions, prompt_length, length)
    states = torch.stack([outputs[layer][positions] for layer in request.capture])
    return logits[prompt_length - 1 : -1], states.squeeze(1)


def build_requests():
    vectors = np.random.default_rng(0).standard_normal((len(LAYERS), WIDTH), dtype=np.float32)
    for index, (operation, positions) in enumerate(product(OPERATIONS, POSITIONS)):
        build_request = partial(
            Request,
            PROMPTS[index % 2],
            edit=Edit(LAYERS, vectors, 0.8, operation, positions),
            watch=WATCHED,
            capture=CAPTURED,
            capture_positions=POSITIONS[(index + index // len(POSITIONS)) % len(POSITIONS)],
        )
        yield build_request(score=((30, 31, 32),))
        yield build_request(generate=Generation(3))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_both_paths_match_plain_hooks(architecture):
    model, requests = get_model(architecture), list(build_requests())
    engine = Engine(model, decode)
    assert (engine.path, engine.reason) == ("shared-prefix", None)
    assert engine.paths.max_tree_length > max(request.max_length for request in requests)
    tree_readings = engine.read(requests)
    engine.paths = replace(engine.paths, read_tree=None)
    for request, *readings in zip(requests, tree_readings, engine.read(requests), strict=True):
        tokens = request.score[0] if request.score else readings[0].sequences[0].ids
        logits, states = run_with_hooks(model, request, tokens)
        for reading in readings:
            (sequence,) = reading.sequences
            assert sequence.ids == (request.score or [tuple(logits.argmax(1).tolist())])[0]
            log_probs = logits.log_softmax(1)[range(3), tokens]
            np.testing.assert_allclose(sequence.log_probs, log_probs, atol=3e-4)
            np.testing.assert_allclose(sequence.watched, logits[:, WATCHED], atol=3e-4)
            np.testing.assert_allclose(reading.arrays["states"], states, atol=3e-4, rtol=3e-4)


@pytest.mark.parametrize("length", [1e-30, 1e25])
def test_a_projection_does_not_depend_on_the_length_of_its_vector(length):
    model, vectors = get_model("llama"), np.linspace(-1, 2, WIDTH, dtype=np.float32)[None]
    unit, scaled = (
        Request(PROMPTS[0], ((30,),), edit=Edit((1,), v, operation="project"), capture=(1,))
        for v in (vectors, vectors * length)
    )
    _, expected = run_with_hooks(model, unit, (30,))
    readings = *Engine(model, decode).read([scaled]), ReferenceBackend(model, decode).read(scaled)
    for reading in readings:
        np.testing.assert_allclose(reading.arrays["states"], expected, atol=3e-4)
