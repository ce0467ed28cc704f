"""The engine against the reference backend, on random requests and random small models."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from harness.engine import Engine, dispatch, forward
from harness.errors import InputError
from harness.models.loading import load_model
from harness.spec.requests import Edit, Generation, Request
from harness.spec.sweeps import EditSweep, read_sweeps_as_requests
from replay.reference import ReferenceBackend
from tests.harness.engine.architectures import (
    ARCHITECTURES,
    LAYER_COUNT,
    VOCABULARY_SIZE,
    build_model,
    decode,
    get_model,
)
from tests.harness.engine.readings import (
    BOTH_PATHS,
    ONES,
    assert_matches_reference,
    assert_same_readings,
    build_engine,
    generate_requests,
    record_row_counts,
    set_limits,
)
from tests.support.tiny_models import (
    save_tiny_adapter,
    save_tiny_classifier,
    save_tiny_embedder,
    save_tiny_model,
)

QUICK_ARCHITECTURES = ("qwen2", "gemma4_text/shared_keys")


@pytest.mark.parametrize(
    "architecture",
    [
        name if name in QUICK_ARCHITECTURES else pytest.param(name, marks=pytest.mark.slow)
        for name in ARCHITECTURES
    ],
)
def test_every_field_matches_reference(architecture):
    requests = generate_requests(list(ARCHITECTURES).index(architecture), 30)
    readings = assert_matches_reference(build_engine(get_model(architecture)), requests)
    plain_readings = build_engine(get_model(architecture), "plain").read(requests)
    assert_same_readings(plain_readings, readings, 3e-4)


@BOTH_PATHS
def test_adapters_match_reference_and_leave_no_state(tmp_path, path):
    directory = save_tiny_model(tmp_path / "model", layers=LAYER_COUNT)
    engine = build_engine(load_model(directory, "causal", "float32"), path)
    base_readings = engine.read(generate_requests(22, 12))
    engine.load_adapter("tuned", save_tiny_adapter(tmp_path / "adapter", directory))
    assert_matches_reference(engine, generate_requests(21, 16, adapters=(None, "tuned")))
    assert_same_readings(engine.read(generate_requests(22, 12)), base_readings)


@BOTH_PATHS
def test_small_limits_change_no_reading(monkeypatch, path):
    engine, requests = build_engine(get_model("mistral"), path), generate_requests(20, 50)
    expected = engine.read(requests)
    set_limits(
        monkeypatch,
        engine,
        max_tree_nodes=20,
        chunk_rows=5,
        head_logits=3 * VOCABULARY_SIZE,
        reduced_logits=VOCABULARY_SIZE,
        max_slots=2,
        padded_tokens=30,
    )
    monkeypatch.setattr(forward, "MIN_EARLY_STOP_NODES", 1)
    assert_same_readings(build_engine(engine.model, path).read(requests), expected, 3e-4)


@pytest.mark.parametrize("architecture", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_long_prompts_beside_short_ones(monkeypatch, architecture):
    ids = tuple(np.random.default_rng(0).integers(VOCABULARY_SIZE, size=600).tolist())
    prompts = [ids[:2], ids[: dispatch.SHORT_CONTEXT - 1], ids, ids[:3] + ids[::-1]]
    requests = [
        Request(prompt, ((7, 8, 9),), generate, Edit((1,), ONES))
        for prompt in prompts
        for generate in (None, Generation(2))
    ]
    engine = build_engine(get_model(architecture))
    set_limits(monkeypatch, engine, min_path_rows=400)
    assert_matches_reference(engine, requests)


def test_unedited_readings_of_a_prompt_are_identical_across_trees(monkeypatch):
    engine = build_engine(get_model("llama"))
    set_limits(monkeypatch, engine, max_tree_nodes=40)
    request = Request(tuple(range(30)), ((7, 8),))
    sweep = [replace(request, edit=Edit((1,), ONES, dose)) for dose in range(-20, 1)]
    first, *_, last = engine.read([replace(request, capture=(0,)), *sweep])
    np.testing.assert_array_equal(first.sequences[0].table, last.sequences[0].table)


@BOTH_PATHS
def test_zero_scale_is_identical_to_no_edit(path):
    unedited = [replace(request, edit=None) for request in generate_requests(23, 12)]
    edited = [replace(request, edit=Edit((1,), ONES, 0.0, "replace")) for request in unedited]
    readings = build_engine(get_model("llama"), path).read(unedited + edited)
    assert_same_readings(readings[:12], readings[12:])


@BOTH_PATHS
def test_sweeps_match_their_requests(path):
    engine, rng = build_engine(get_model("llama"), path), np.random.default_rng(0)
    edits = [Edit((1,), ONES, 5.0), Edit((0,), ONES, 0.0, "project", "all"), Edit((2,), -ONES)]
    requests = [Request((0, 5, 6), ((7,), (8, 9)), watch=(4,)), Request((0, 5), ((7, 8, 9),))]
    sweeps = [
        EditSweep(request, edits[index:], rng.integers(2, size=9), rng.choice([-1, 0, 0.5], 9))
        for index, request in enumerate(requests)
    ]
    expected = read_sweeps_as_requests(ReferenceBackend(engine.model, decode).read_batch, sweeps)
    for tables, expected_tables in zip(engine.read_sweeps(sweeps), expected, strict=True):
        for table, expected_table in zip(tables, expected_tables, strict=True):
            np.testing.assert_allclose(table, expected_table, atol=3e-4, strict=True)


@BOTH_PATHS
def test_patching_every_position_of_a_layer_gives_the_source_prompts_logits(path):
    engine = build_engine(get_model("llama"), path)
    source = Request((0, 5, 6, 7), capture=(0,), capture_positions="prompt", distribution=True)
    (expected,) = engine.read([source])
    edit = Edit((0,), expected.arrays["states"][:, 1:], operation="replace", positions=(1, 2, -1))
    (patched,) = engine.read([Request((0, 9, 9, 9), edit=edit, distribution=True)])
    np.testing.assert_allclose(*(r.arrays["distribution"] for r in (patched, expected)), atol=1e-4)


def count_rows(requests):
    return [*map(sum, record_row_counts(build_engine(get_model("llama")), requests))]


def test_shared_work_is_done_once():
    requests = [
        Request((0, 5, 6, last), ((20, 21, 22), (20, 23), (24,)), edit=Edit((1,), ONES.copy(), d))
        for last in (7, 8)
        for d in (-1, 0, 1, 1)
    ]
    # A shared prefix of 3; then for each prompt and dose, the last prompt token, 20 and 21.
    unedited, edited = 3 + 2 * 3, 2 * 2 * 3
    assert count_rows(requests) == [unedited] * 2 + [unedited + edited] * 2 + [2 * 3 * 3]


def test_work_before_the_first_edited_position_and_layer_is_shared():
    request = Request(tuple(range(10)), ((20,),))
    edits = [None, Edit((0,), ONES, positions=(7,)), Edit((2,), ONES, positions=(4,))]
    assert count_rows([replace(request, edit=edit) for edit in edits]) == [10, 13, 13, 19, 3]


def test_prompts_under_one_edit_at_all_positions_share_their_prefix():
    edit = Edit((1,), ONES, operation="project", positions="all")
    requests = [Request((*range(70), *[99] * n), ((20,),), edit=edit) for n in (1, 2)]
    assert count_rows(requests) == [72, 72, 72, 72, 2]


def test_layers_after_the_last_capture_are_skipped():
    requests = [Request((0, 5, 6), capture=(0, 1), edit=Edit((1, 3), np.vstack([ONES, ONES])))]
    assert count_rows(requests) == [3, 3, 0, 0, 0]
    assert_matches_reference(build_engine(get_model("llama")), requests)


@BOTH_PATHS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_give_float32_logits_near_the_reference(path, dtype):
    engine = build_engine(get_model("llama", dtype), path)
    reference = ReferenceBackend(build_model("llama", dtype).float(), decode)
    requests = generate_requests(24, 10)
    errors, logits = [], []
    for request, actual in zip(requests, engine.read(requests), strict=True):
        generated = actual.sequences[len(request.score)].ids if request.generate else None
        expected = reference.read(request, generated)
        for a, b in zip(actual.sequences, expected.sequences, strict=True):
            errors += [*np.subtract(a.log_probs, b.log_probs)]
            logits += a.table[:, 1].tolist()
    assert np.abs(errors).max() < 0.2
    assert (torch.tensor(logits).to(dtype) != torch.tensor(logits)).float().mean() > 0.9


def test_residual_stream_keeps_an_edit_that_bfloat16_would_round_away():
    engine, request = (
        build_engine(get_model("llama", torch.bfloat16)),
        Request((0, 5), capture=(1,)),
    )
    first, second = engine.read([request, replace(request, edit=Edit((1,), ONES, 1e-4))])
    np.testing.assert_allclose(second.arrays["states"] - first.arrays["states"], 1e-4, rtol=0.02)


def test_model_is_restored_after_an_error():
    model, request = get_model("llama"), Request((0, 5, 6), ((7, 8),))
    expected = ReferenceBackend(model, decode).read(request)
    engine = build_engine(model)
    with pytest.raises(InputError, match="absent"):
        engine.read([request, replace(request, adapter="absent")])
    assert_same_readings([ReferenceBackend(model, decode).read(request)], [expected])
    assert engine.read([]) == []


@pytest.mark.parametrize(
    ("save_model", "kind"),
    [(save_tiny_embedder, "embedding"), (save_tiny_classifier, "classifier")],
)
def test_encoders_match_reference(tmp_path, save_model, kind):
    engine = Engine(load_model(save_model(tmp_path), kind, "float32"), decode)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    texts = [("Rome",), ("The sea is blue.",), ("Paris", "It is"), ("Yes or no?", "That is true.")]
    assert_matches_reference(engine, [Request(tuple(tokenizer.encode(*text))) for text in texts])
    assert engine.path == "plain"


def test_real_model_matches_reference():
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.txt", "model.safetensors"]
    directory = Path(snapshot_download(name, allow_patterns=files))
    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompt, *answers = (
        tuple(tokenizer.encode(text))
        for text in ("The capital of France is", " Paris", " Kuala Lumpur")
    )
    vectors = np.random.default_rng(0).standard_normal((2, 576), dtype=np.float32)
    requests = [
        Request(prompt, generate=Generation(2)),
        Request(prompt, tuple(answers), edit=Edit((14, 15), vectors, 2.0)),
    ]
    engine = Engine(load_model(directory, "causal", "float32"), tokenizer.decode)
    assert engine.path == "shared-prefix"
    assert assert_matches_reference(engine, requests)[0].sequences[0].text.startswith(" Paris")
