"""Decoding: stop conditions, markers, slots and shared prompts."""

import numpy as np
import pytest
from transformers import GenerationConfig

from harness.engine import slot_attention
from harness.spec.requests import Edit, Generation, Request
from tests.harness.engine.architectures import build_model, decode, get_model
from tests.harness.engine.readings import (
    BOTH_PATHS,
    ONES,
    assert_matches_reference,
    build_engine,
    record_row_counts,
    set_limits,
)


@BOTH_PATHS
def test_generation_config_of_the_model_is_ignored(path):
    engine, request = build_engine(build_model("llama"), path), Request((0, 5), (), Generation(8))
    first, second, *_ = engine.read([request])[0].sequences[0].ids
    engine.model.generation_config = GenerationConfig(
        do_sample=True, repetition_penalty=9.0, suppress_tokens=[first], eos_token_id=second
    )
    assert_matches_reference(engine, [request])


@BOTH_PATHS
def test_each_stop_reason_and_a_marker_inside_the_response(path):
    engine = build_engine(get_model("llama"), path)
    candidates = [Request((0, token), generate=Generation(4)) for token in range(260, 280)]
    prompt, ids = next(
        (request.prompt, reading.sequences[0].ids)
        for request, reading in zip(candidates, engine.read(candidates), strict=True)
        if len(set(reading.sequences[0].text)) == 4
    )
    generations = [
        Generation(6, stop_tokens=ids[2:3], marker=(7, 8)),
        Generation(6, stop_texts=(decode(ids[1:3]),)),
        Generation(4, marker=ids[2:3]),
        Generation(4, marker=ids[:2]),
    ]
    readings = assert_matches_reference(engine, [Request(prompt, generate=g) for g in generations])
    responses = [reading.sequences[0] for reading in readings]
    assert [response.stop for response in responses] == ["token", "text", "length", "length"]
    assert [len(response.ids) for response in responses] == [3, 3, 4, 4]
    np.testing.assert_allclose(readings[2].sequences[1].table, responses[2].table[2:3], atol=1e-4)
    np.testing.assert_allclose(readings[3].sequences[1].table, responses[3].table[:2], atol=1e-4)


def test_waiting_sequences_take_over_finished_slots(monkeypatch):
    engine = build_engine(get_model("llama"))
    set_limits(monkeypatch, engine, max_slots=2)
    requests = [
        Request((0, 5, n), generate=Generation(count)) for n, count in enumerate([2, 8, 2, 2])
    ]
    # The prefix is run once. One slot decodes 8 tokens while the other decodes three sequences.
    assert record_row_counts(engine, requests)[0] == [2] + [2] * 6 + [1] * 2
    assert_matches_reference(engine, requests)


def test_one_token_prompts():
    requests = [Request((n,), generate=Generation(3), edit=Edit((1,), ONES)) for n in (4, 5)]
    assert_matches_reference(build_engine(get_model("llama")), requests)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss"])
def test_shared_prompt_tokens_are_stored_once_for_all_slots(monkeypatch, architecture):
    engine, capacities = build_engine(get_model(architecture)), []
    allocate_slots = slot_attention.SlotAttention.allocate_slots

    def record_capacity(self, slot_count):
        capacities.append(self.capacity)
        allocate_slots(self, slot_count)

    monkeypatch.setattr(slot_attention.SlotAttention, "allocate_slots", record_capacity)
    set_limits(monkeypatch, engine, max_slots=5, width_block=16)
    prefixes = [tuple(range(40)), (*range(20), *range(100, 130))]
    prompts = [(3, 4), *((*prefix, *[200 + n] * n) for prefix in prefixes for n in range(4))]
    assert_matches_reference(engine, [Request(p, generate=Generation(3)) for p in prompts])
    assert capacities == [16]
