"""Activation patching over every layer and position, beside nnsight at its best batch size.

Both sides capture a clean prompt's states, put each into a corrupted prompt, and read the logit
difference of two answers. The prompts differ from their second token on. In the second job they
follow a worked example, whose positions are not patched; nnsight runs whole prompts in both jobs.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.subject import ON_GPU, get_subject, wrap_in_nnsight
from benchmarks.timing import Comparison, find_fastest_size, time_job
from harness.engine import Engine
from harness.spec.requests import Edit, Ids, Request

CLEAN = "When John and Mary went to the store, John gave a drink to"
CORRUPTED = "When Mary and John went to the store, Mary gave a drink to"
FEW_SHOT_PREFIX = "When Anna and Tom went to the park, Tom gave a ball to Anna.\n"
ANSWERS = (" Mary", " John")
PEER_BATCHES = (105, 420) if ON_GPU else (14, 28, 56)
PEER_SAMPLE = 420 if ON_GPU else 56


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    if not find_spec("nnsight"):
        return
    engine = get_subject().load_engine()
    tokenizer = transformers.AutoTokenizer.from_pretrained(get_subject().directory)
    peer, answers = wrap_in_nnsight(engine.model), tuple(tokenizer.encode("".join(ANSWERS)))
    for prefix in ("",) if quick else ("", FEW_SHOT_PREFIX):
        clean, corrupted = (tuple(tokenizer.encode(prefix + text)) for text in (CLEAN, CORRUPTED))
        positions = range(len(clean) - len(tokenizer.encode(CLEAN)), len(clean))
        sites = list(product(range(engine.model.config.num_hidden_layers), positions))
        inputs = clean, corrupted, answers
        seconds, actual = time_job(partial(patch_with_engine, engine, *inputs, sites))
        patch = partial(patch_with_nnsight, peer, *inputs)
        batch_size = find_fastest_size(partial(patch, sites[:PEER_SAMPLE]), PEER_BATCHES)
        peer_seconds, expected = time_job(partial(patch, sites, batch_size))
        np.testing.assert_allclose(actual, expected, atol=0.5 if ON_GPU else 1e-3)
        job = f"activation patching, every layer at {len(positions)} of {len(clean)} positions"
        yield Comparison(job, seconds, f"nnsight by {batch_size}", peer_seconds, 5)


def patch_with_engine(
    engine: Engine, clean: Ids, corrupted: Ids, answers: Ids, sites: list[tuple[int, int]]
) -> list[float]:
    """Return the logit difference of `answers` after patching each (layer, position) of `sites`."""
    layers = tuple(range(engine.model.config.num_hidden_layers))
    (reading,) = engine.read([Request(clean, capture=layers, capture_positions="prompt")])
    states = reading.arrays["states"]
    requests = [
        Request(
            corrupted,
            score=tuple((answer,) for answer in answers),
            edit=Edit((layer,), states[[layer], position], 1.0, "replace", (position,)),
        )
        for layer, position in sites
    ]
    return [r.sequences[0].log_prob - r.sequences[1].log_prob for r in engine.read(requests)]


@torch.no_grad()
def patch_with_nnsight(
    model: Any,
    clean: Ids,
    corrupted: Ids,
    answers: Ids,
    sites: list[tuple[int, int]],
    batch_size: int,
) -> list[float]:
    """Return the same differences, from one trace for each `batch_size` sites."""
    states, differences = [], []
    with model.trace(torch.tensor([clean]), logits_to_keep=1, use_cache=False):
        for module in model.model.layers:
            states.append(module.output[0])
    for start in range(0, len(sites), batch_size):
        batch = sites[start : start + batch_size]
        layers, positions = np.array(batch).T
        with model.trace(torch.tensor([corrupted] * len(batch)), logits_to_keep=1, use_cache=False):
            for layer in np.unique(layers).tolist():
                rows = np.flatnonzero(layers == layer)
                output = model.model.layers[layer].output
                output[rows, positions[rows]] = states[layer][positions[rows]]
            logits = model.output.logits[:, -1].save()
        differences += (logits[:, answers[0]] - logits[:, answers[1]]).tolist()
    return differences
