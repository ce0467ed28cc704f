"""Scoring prompts that share nothing, beside plain batched forward passes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks.subject import ON_GPU, generate_prompts, get_subject
from benchmarks.timing import Comparison, find_fastest_size, time_job
from harness.spec.requests import Ids, Request

PROMPT_LENGTHS, TOTAL_TOKENS = ((256, 2048, 12_000), 48_000) if ON_GPU else ((256, 2048), 2048)
PEER_BATCH_TOKENS = (8192, 32_768) if ON_GPU else (512, 2048)
ANSWER = 1000


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    engine = get_subject().load_engine()
    for length in PROMPT_LENGTHS[:1] if quick else PROMPT_LENGTHS:
        prompts = generate_prompts(TOTAL_TOKENS // length, length)
        requests = [Request(prompt, score=((ANSWER,),)) for prompt in prompts]
        seconds, readings = time_job(partial(engine.read, requests), 2 if ON_GPU else 1)
        score_prompts = partial(score_in_batches, engine.model, prompts)
        sizes = {max(tokens // length, 1) for tokens in PEER_BATCH_TOKENS}
        batch_size = find_fastest_size(score_prompts, sizes) if len(sizes) > 1 else sizes.pop()
        peer_seconds, expected = time_job(partial(score_prompts, batch_size))
        actual = [reading.sequences[0].log_prob for reading in readings]
        np.testing.assert_allclose(actual, expected, atol=0.5 if ON_GPU else 2e-3)
        job = f"scoring, {len(prompts)} unshared prompts of {length:,} tokens"
        yield Comparison(job, seconds, f"forward passes by {batch_size}", peer_seconds, 1)


@torch.inference_mode()
def score_in_batches(model: PreTrainedModel, prompts: list[Ids], batch_size: int) -> list[float]:
    """Return the log-probability of ANSWER after each of `prompts`, which have equal lengths."""
    scores = [
        model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[:, 0].float().log_softmax(1)
        for ids in torch.tensor(prompts, device=model.device).split(batch_size)
    ]
    return torch.cat(scores)[:, ANSWER].tolist()
