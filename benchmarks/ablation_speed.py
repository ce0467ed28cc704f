"""Generation with a direction projected out, beside nnsight at its best batch size.

The direction is removed from every layer's output at every position. The prompts are chat
questions, and each response ends at its end token or at the token limit.
"""

import json
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.subject import ON_GPU, assert_same_responses, get_subject, wrap_in_nnsight
from benchmarks.timing import Comparison, time_job
from harness.spec.requests import Edit, Generation, Ids, Request, Vectors

PROMPT_COUNT = 120 if ON_GPU else 48
TOKEN_LIMITS = (32, 128)
PEER_BATCHES = (PROMPT_COUNT // 4, PROMPT_COUNT // 2, PROMPT_COUNT)
QUESTIONS = "templates/data/quiz.jsonl"


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    if not find_spec("nnsight"):
        return
    engine = get_subject().load_engine()
    tokenizer = transformers.AutoTokenizer.from_pretrained(get_subject().directory)
    lines = files("prereg").joinpath(QUESTIONS).read_text().splitlines()
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    encoded = tokenizer.apply_chat_template(chats[:PROMPT_COUNT], add_generation_prompt=True)
    prompts = sorted(map(tuple, encoded["input_ids"]), key=len)
    config = engine.model.config
    direction = np.random.default_rng(0).standard_normal(config.hidden_size, np.float32)
    layers = tuple(range(config.num_hidden_layers))
    edit = Edit(layers, np.tile(direction, (len(layers), 1)), operation="project", positions="all")
    peer = partial(generate_with_nnsight, wrap_in_nnsight(engine.model), tokenizer, direction)
    peer(1, prompts[:1], 1)
    for max_tokens in TOKEN_LIMITS[:1] if quick else TOKEN_LIMITS:
        generation = Generation(max_tokens, stop_tokens=(tokenizer.eos_token_id,))
        requests = [Request(prompt, generate=generation, edit=edit) for prompt in prompts]
        seconds, readings = time_job(partial(engine.read, requests))
        timings = {n: time_job(partial(peer, max_tokens, prompts, n)) for n in PEER_BATCHES}
        batch_size = min(timings, key=lambda size: timings[size][0])
        peer_seconds, expected = timings[batch_size]
        assert_same_responses([reading.sequences[0].ids for reading in readings], expected)
        job = f"ablated generation, {len(prompts)} prompts, up to {max_tokens} tokens"
        yield Comparison(job, seconds, f"nnsight by {batch_size}", peer_seconds, 2)


@torch.no_grad()
def generate_with_nnsight(
    model: Any,
    tokenizer: Any,
    direction: Vectors,
    max_tokens: int,
    prompts: list[Ids],
    batch_size: int,
) -> list[Ids]:
    """Return the responses to `prompts`, in left-padded batches of `batch_size`."""
    unit = torch.as_tensor(direction / np.linalg.norm(direction)).to(model.lm_head.weight)
    end_token, responses = tokenizer.eos_token_id, []
    settings = {"do_sample": False, "eos_token_id": end_token, "pad_token_id": end_token}
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        inputs = tokenizer.pad(
            {"input_ids": [*map(list, batch)]}, padding_side="left", return_tensors="pt"
        )
        outputs = []
        with model.generate(max_new_tokens=max_tokens, **settings) as tracer:
            with tracer.invoke(inputs):
                for _ in tracer.iter[:max_tokens]:
                    for layer in model.model.layers:
                        states = layer.output
                        states -= (states @ unit)[..., None] * unit
            with tracer.invoke():
                outputs.append(tracer.result)
        for ids in outputs[0][:, inputs["input_ids"].shape[1] :].tolist():
            responses.append(tuple(ids[: [*ids, end_token].index(end_token) + 1]))
    return responses
