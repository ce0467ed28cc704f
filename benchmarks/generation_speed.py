"""Greedy generation in the engine, beside transformers' `generate` and `generate_batch`."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

from benchmarks.subject import ON_GPU, assert_same_responses, generate_prompts, get_subject
from benchmarks.timing import Comparison, time_job
from harness.engine import Engine
from harness.spec.requests import Edit, Generation, Ids, Request

PROMPT_COUNTS, PROMPT_LENGTH, MAX_TOKENS = ((64, 1300), 64, 128) if ON_GPU else ((8, 64), 8, 32)
ADAPTER_RANK = 32


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    engine = get_subject().load_engine()
    for count in PROMPT_COUNTS[:1] if quick else PROMPT_COUNTS:
        prompts = generate_prompts(count, PROMPT_LENGTH)
        requests = [Request(prompt, generate=Generation(MAX_TOKENS)) for prompt in prompts]
        job = f"generation, {count:,} prompts, {MAX_TOKENS} tokens"
        seconds, responses = _time_engine(engine, requests)
        peers = {"generate": generate_padded}
        if ON_GPU:  # On a CPU its paged attention is several times slower than `generate`.
            peers["generate_batch"] = generate_continuously
        timings = {name: _time_peer(peer, engine.model, prompts) for name, peer in peers.items()}
        for _, peer_responses in timings.values():
            assert_same_responses(responses, peer_responses)
        name = min(timings, key=lambda name: timings[name][0])
        note = f"{count * MAX_TOKENS / seconds:,.0f} tokens/s"
        yield Comparison(job, seconds, name, timings[name][0], 2, note)

    config = engine.model.config
    vectors = np.random.default_rng(0).standard_normal((count, 1, config.hidden_size), np.float32)
    edited = [
        replace(request, edit=Edit((config.num_hidden_layers // 2,), vector, positions="all"))
        for request, vector in zip(requests, vectors, strict=True)
    ]
    edited_seconds, _ = _time_engine(engine, edited)
    yield Comparison(f"{job}, an edit for each", edited_seconds, "unedited", seconds, 0.9)

    lora = peft.LoraConfig(r=ADAPTER_RANK, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(get_subject().load_model(), lora).eval()
    with tempfile.TemporaryDirectory() as directory:
        adapted.save_pretrained(directory, save_embedding_layers=False)
        engine.load_adapter("tuned", Path(directory))
    peer_seconds, peer_responses = _time_peer(generate_padded, adapted, prompts)
    del adapted
    seconds, responses = _time_engine(engine, [replace(r, adapter="tuned") for r in requests])
    assert_same_responses(responses, peer_responses)
    job = f"{job}, a rank-{ADAPTER_RANK} adapter"
    yield Comparison(job, seconds, "peft + generate", peer_seconds, 2)


def _time_engine(engine: Engine, requests: list[Request]) -> tuple[float, list[Ids]]:
    engine.read([replace(requests[0], generate=Generation(2))])
    seconds, readings = time_job(partial(engine.read, requests))
    return seconds, [reading.sequences[0].ids for reading in readings]


def _time_peer(generate: Any, model: Any, prompts: list[Ids]) -> tuple[float, list[Ids]]:
    generate(model, prompts[:1], 2)
    return time_job(partial(generate, model, prompts, MAX_TOKENS))


@torch.inference_mode()
def generate_padded(model: Any, prompts: list[Ids], max_tokens: int) -> list[Ids]:
    """Return `generate`'s responses to `prompts` of equal length, as one batch."""
    ids = torch.tensor(prompts, device=model.device)
    output = model.generate(
        input_ids=ids, max_new_tokens=max_tokens, do_sample=False, eos_token_id=None
    )
    return [tuple(row) for row in output[:, ids.shape[1] :].tolist()]


def generate_continuously(model: Any, prompts: list[Ids], max_tokens: int) -> list[Ids]:
    """Return `generate_batch`'s responses to `prompts`."""
    config = transformers.GenerationConfig(
        max_new_tokens=max_tokens, do_sample=False, eos_token_id=-1
    )
    outputs = model.generate_batch([*map(list, prompts)], config).values()
    responses = {tuple(output.prompt_ids): tuple(output.generated_tokens) for output in outputs}
    return [responses[prompt] for prompt in prompts]
