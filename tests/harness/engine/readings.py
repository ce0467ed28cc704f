"""Random requests, and comparisons of their readings."""

from dataclasses import replace

import numpy as np
import pytest

from harness.engine import Engine
from harness.engine.profiles import PROFILES
from harness.models.loading import get_decoder_layers
from harness.spec.requests import OPERATIONS, Edit, Generation, Request
from replay.reference import ReferenceBackend
from tests.harness.engine.architectures import (
    LAYER_COUNT,
    VOCABULARY_SIZE,
    WIDTH,
    decode,
)

BOTH_PATHS = pytest.mark.parametrize("path", ["shared-prefix", "plain"])
ONES = np.ones((1, WIDTH), np.float32)


def build_engine(model, path="shared-prefix"):
    engine = Engine(model, decode)
    if path == "plain":
        engine.paths = replace(engine.paths, read_tree=None)
    assert engine.path == path, engine.reason
    return engine


def generate_requests(seed, count, adapters=(None,)):
    """Return requests whose prompts share prefixes, with every field set in some."""
    rng = np.random.default_rng(seed)

    def draw_ids(min_length, max_length, limit=VOCABULARY_SIZE):
        return tuple(rng.integers(limit, size=rng.integers(min_length, max_length + 1)).tolist())

    def draw_layers():
        return tuple(set(draw_ids(1, 3, LAYER_COUNT)))

    def choose(options):
        return options[rng.integers(len(options))]

    def draw_optional(value, default=None):
        return value if rng.random() < 0.4 else default

    def draw_edit(layers):
        positions = choose(["last", "last", "prompt", "generated", "all", (0,), (-1,)])
        vectors = rng.standard_normal((len(layers), WIDTH), dtype=np.float32)
        return Edit(layers, vectors, 1.0, choose(OPERATIONS), positions)

    prefix = draw_ids(9, 9)
    prompts = [prefix[:1], prefix, *(prefix[: rng.integers(10)] + draw_ids(1, 14) for _ in "abcd")]
    continuations = [prefix[1:4], (), *(draw_ids(1, 4) for _ in range(4))]
    edits = [draw_edit(layers) for layers in (draw_layers(), draw_layers(), (0,), (3,), (1, 2))]
    generations = [
        Generation(4),
        Generation(3, marker=(70,)),
        Generation(5, draw_ids(90, 90), ("e", "t"), marker=(71, 72, 73)),
        Generation(4, temperature=0.7, top_p=0.8, seed=seed),
    ]
    requests = []
    for _ in range(count):
        score = tuple(choose(continuations) for _ in range(rng.integers(3)))
        generate, gradient = draw_optional(choose(generations)), draw_optional(draw_ids(2, 2))
        positions = ["last", "prompt", (-1,)]
        if not gradient and (generate or len(score) == 1):
            positions += ["generated", "all"]
        edit = tuple(
            replace(choose(edits), scale=choose([-1, 0.5, 1.5])) for _ in range(rng.integers(3))
        )
        request = Request(
            choose(prompts),
            score,
            generate,
            edit,
            watch=draw_ids(0, 2),
            capture=draw_optional(draw_layers()[::-1], ()),
            gradient=gradient,
            distribution=draw_optional(True, False),
            adapter=choose(adapters),
            capture_positions=choose(positions),
        )
        requests.append(request)
    return requests


def assert_same_readings(actual, expected, tolerance=0.0):
    for first, second in zip(actual, expected, strict=True):
        assert first.arrays.keys() == second.arrays.keys()
        pairs = [(first.arrays[name], second.arrays[name]) for name in first.arrays]
        for a, b in zip(first.sequences, second.sequences, strict=True):
            assert (a.ids, a.top_ids, a.stop, a.text) == (b.ids, b.top_ids, b.stop, b.text)
            pairs.append((a.table, b.table))
        for a, b in pairs:
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def record_row_counts(engine, requests):
    """Return the row count of each call of each decoder layer, and then of the output head."""
    modules = [layer.mlp for layer in get_decoder_layers(engine.model)]
    modules.append(engine.model.get_output_embeddings())
    row_counts = {module: [] for module in modules}

    def record_call(module, args, output):
        row_counts[module].append(args[0].shape[:-1].numel())

    hooks = [module.register_forward_hook(record_call) for module in modules]
    engine.read(requests)
    for hook in hooks:
        hook.remove()
    return list(row_counts.values())


def set_limits(monkeypatch, engine, **limits):
    device_type = engine.model.device.type
    monkeypatch.setitem(PROFILES, device_type, replace(PROFILES[device_type], **limits))


def assert_matches_reference(engine, requests):
    readings, reference = engine.read(requests), ReferenceBackend(engine.model, engine.decode)
    assert_same_readings(readings, [reference.read(request) for request in requests], 3e-4)
    return readings
