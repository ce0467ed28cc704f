"""Adapters load and train as peft's do, and never change the base model."""

import peft
import pytest
import torch

from harness.errors import InputError
from harness.models import adapters, loading
from harness.models.training import train_adapter
from harness.spec.requests import Example, Training
from tests.harness.engine.architectures import ARCHITECTURES
from tests.support.checkpoints import compute_logits, omit_keys, rewrite_weights
from tests.support.tiny_models import save_tiny_adapter, save_tiny_model

EXAMPLES = [Example((0, 5, 6), (7, 8)), Example((0, 9), (7,))]
TRAINING = Training(("tuned",), EXAMPLES, rank=2, alpha=4, learning_rate=0.05, batch=1, seed=0)
FAST_ARCHITECTURES = ("gpt2", "qwen3_moe")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_adapters_match_peft_and_are_never_merged(directory, tmp_path, dtype):
    saved = {
        "villain.epoch 1": save_tiny_adapter(tmp_path / "a", directory, target_modules=["v_proj"]),
        "weight": save_tiny_adapter(tmp_path / "b", directory, seed=1, lora_dropout=0.5),
    }
    model = loading.load_model(directory, "causal", dtype)
    base = compute_logits(model)
    for name, path in saved.items():
        adapters.load_adapter(model, name, path)
        assert torch.equal(compute_logits(model), base)
    for name, path in saved.items():
        expected = peft.PeftModel.from_pretrained(
            loading.load_model(directory, "causal", dtype), path
        )
        adapters.select_adapter(model, name)
        assert torch.equal(compute_logits(model), compute_logits(expected))
        assert not torch.equal(compute_logits(model), base)
    adapters.select_adapter(model, None)
    assert torch.equal(compute_logits(model), base)


@pytest.mark.parametrize(
    "transform",
    [
        omit_keys("layers.1.mlp.up_proj.lora_B"),
        lambda weights: {key.replace("layers", "blocks"): w for key, w in weights.items()},
        lambda weights: weights | {"base_model.model.model.norm.weight": torch.zeros(32)},
        lambda weights: {key: w[1:].clone() for key, w in weights.items()},
    ],
    ids=["missing", "renamed", "overwrites the base", "wrong shape"],
)
def test_an_adapter_whose_keys_do_not_all_load_is_refused(directory, tmp_path, transform):
    adapter = save_tiny_adapter(tmp_path / "adapter", directory)
    rewrite_weights(adapter / "adapter_model.safetensors", transform)
    model = loading.load_model(directory, "causal", "float32")
    base = compute_logits(model)
    with pytest.raises(InputError, match='"tuned"'):
        adapters.load_adapter(model, "tuned", adapter)
    with pytest.raises(InputError, match="No adapter"):
        adapters.select_adapter(model, "tuned")
    assert torch.equal(compute_logits(model), base)


@pytest.mark.parametrize(
    "option",
    [
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["norm"]},
        {"kasa_config": peft.KasaConfig()},
        {"bias": "all"},
    ],
)
def test_an_adapter_that_changes_the_base_model_is_refused(directory, tmp_path, option):
    adapter = save_tiny_adapter(tmp_path / "adapter", directory, **option)
    with pytest.raises(InputError, match=next(iter(option))):
        adapters.load_adapter(loading.load_model(directory, "causal", "float32"), "tuned", adapter)


def test_an_adapter_needs_its_files_and_its_own_name(directory, tmp_path):
    model = loading.load_model(directory, "causal", "float32")
    with pytest.raises(InputError, match=r"adapter_config\.json"):
        adapters.load_adapter(model, "tuned", directory)
    adapters.load_adapter(model, "tuned", save_tiny_adapter(tmp_path / "adapter", directory))
    with pytest.raises(InputError, match="already"):
        adapters.load_adapter(model, "tuned", tmp_path / "adapter")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FAST_ARCHITECTURES else pytest.mark.slow)
        for name in ARCHITECTURES
    ],
)
def test_each_architecture_loads_and_trains_adapters_as_peft_does(tmp_path, name):
    directory = save_tiny_model(
        tmp_path / "model", name.partition("/")[0], layers=4, **ARCHITECTURES[name]
    )
    model = loading.load_model(directory, "causal", "float32")
    base = compute_logits(model)
    files = train_adapter(model, TRAINING)
    assert train_adapter(model, TRAINING) == files
    assert not torch.are_deterministic_algorithms_enabled()
    (tmp_path / "trained").mkdir()
    for file_name, content in zip(("config.json", "model.safetensors"), files[0], strict=True):
        (tmp_path / "trained" / f"adapter_{file_name}").write_bytes(content)

    for path in (tmp_path / "trained", save_tiny_adapter(tmp_path / "random", directory)):
        adapters.load_adapter(model, path.name, path)
        adapters.select_adapter(model, path.name)
        unadapted = loading.load_model(directory, "causal", "float32")
        expected = compute_logits(peft.PeftModel.from_pretrained(unadapted, path))
        torch.testing.assert_close(compute_logits(model), expected)
        assert not torch.allclose(expected, base, atol=1e-3)
    adapters.select_adapter(model, None)
    assert torch.equal(compute_logits(model), base)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_saved_copy_of_lm_head_is_accepted_only_if_unchanged(directory, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    expected = peft.get_peft_model(loading.load_model(directory, "causal", "float32"), config)
    expected.save_pretrained(tmp_path / "lora")
    model = loading.load_model(directory, "causal", "float32")
    adapters.load_adapter(model, "unchanged", tmp_path / "lora")
    adapters.select_adapter(model, "unchanged")
    assert torch.equal(compute_logits(model), compute_logits(expected))

    key = "base_model.model.lm_head.base_layer.weight"
    rewrite_weights(tmp_path / "lora/adapter_model.safetensors", lambda w: w | {key: -w[key]})
    with pytest.raises(InputError, match="replaces weights of the base model"):
        adapters.load_adapter(model, "retrained", tmp_path / "lora")
