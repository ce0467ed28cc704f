"""A checkpoint loads exactly as transformers saved it, or is refused."""

import getpass
import shutil
import socket
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from harness.errors import InputError
from harness.models import loading
from tests.support.checkpoints import omit_keys, rewrite_weights, update_config
from tests.support.tiny_models import save_tiny_adapter, save_tiny_classifier, save_tiny_embedder


def test_each_kind_loads_frozen_and_without_output(directory, tmp_path, capfd):
    directories = {
        "causal": directory,
        "embedding": save_tiny_embedder(tmp_path / "embedder"),
        "classifier": save_tiny_classifier(tmp_path / "classifier"),
    }
    rewrite_weights(directories["embedding"] / "model.safetensors", omit_keys("pooler"))
    capfd.readouterr()
    for kind, path in directories.items():
        model = loading.load_model(path, kind, "bfloat16")
        assert (loading.get_model_kind(model), model.dtype) == (kind, torch.bfloat16)
        assert not model.training
        assert not any(parameter.requires_grad for parameter in model.parameters())
    assert capfd.readouterr() == ("", "")


def test_missing_weights_are_named(directory):
    with pytest.raises(InputError, match=r"score\.weight"):
        loading.load_model(directory, "classifier", "float32")
    rewrite_weights(directory / "model.safetensors", omit_keys("layers.1.mlp.up_proj"))
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj"):
        loading.load_model(directory, "causal", "float32")


def test_pickled_weights_are_refused(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        loading.load_model(directory, "causal", "float32")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", "truncated"),
        ("config.json", "{"),
        ("config.json", '{"model_type": "new"}'),
    ],
)
def test_a_damaged_file_is_an_input_error(directory, name, content):
    (directory / name).write_text(content)
    with pytest.raises(InputError, match="does not load"):
        loading.load_model(directory, "causal", "float32")


def test_a_missing_directory_or_unknown_dtype_is_an_input_error(directory):
    with pytest.raises(InputError, match=r"config\.json"):
        loading.load_model(directory / "absent", "causal", "float32")
    with pytest.raises(InputError, match="int4"):
        loading.load_model(directory, "causal", "int4")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "key",
    ["model.layers.0.mlp.up_proj.weight_scale", "model.layers.6.mlp.up_proj.weight", "v.bias"],
)
def test_weights_that_would_be_ignored_are_named(directory, key, device):
    rewrite_weights(directory / "model.safetensors", lambda w: w | {key: torch.ones(1)})
    with pytest.raises(InputError, match=key):
        loading.load_model(directory, "causal", "float32", device=torch.device(device))


def test_an_encoder_may_keep_its_pretraining_head_but_no_other_unused_weight(tmp_path):
    path = save_tiny_embedder(tmp_path) / "model.safetensors"
    expected = loading.load_model(tmp_path, "embedding", "float32").state_dict()
    rewrite_weights(path, lambda weights: weights | {"cls.predictions.bias": torch.ones(1)})
    torch.testing.assert_close(
        loading.load_model(tmp_path, "embedding", "float32").state_dict(), expected
    )
    rewrite_weights(path, lambda weights: weights | {"encoder.layer.0.scale": torch.ones(1)})
    with pytest.raises(InputError, match=r"layer\.0\.scale"):
        loading.load_model(tmp_path, "embedding", "float32")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization_config": {"quant_method": "vendor_int8"}}, "vendor_int8"),
        ({"is_causal": False}, "is_causal"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "bert"}, "encoder"),
    ],
)
def test_a_config_that_would_give_other_numbers_is_refused(directory, settings, message):
    update_config(directory, **settings)
    with pytest.raises(InputError, match=message):
        loading.load_model(directory, "causal", "float32")


def test_an_adapter_in_the_model_directory_is_refused(directory, tmp_path):
    shutil.copy(save_tiny_adapter(tmp_path / "lora", directory) / "adapter_config.json", directory)
    with pytest.raises(InputError, match="under `adapters`"):
        loading.load_model(directory, "causal", "float32")


def test_a_model_that_does_not_fit_names_its_dtype(directory):
    error = torch.OutOfMemoryError("CUDA out of memory")
    with (
        mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", side_effect=error),
        pytest.raises(InputError, match=r"does not fit .* in float32"),
    ):
        loading.load_model(directory, "causal", "float32")


def test_each_rank_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert loading.get_device() == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match="--nproc-per-node 2"):
        loading.get_device()


def test_the_environment_reports_a_lowered_matmul_precision():
    assert loading.describe_environment()["float32_matmul"] == "highest"
    with torch.backends.flags(fp32_precision="tf32"):
        assert loading.describe_environment()["float32_matmul"] == "high"


def test_the_environment_names_the_software_and_no_user_or_host():
    facts = loading.describe_environment()
    assert facts["torch"] == torch.__version__.partition("+")[0]
    assert {"transformers", "device", "kernels"} <= facts.keys()
    words = " ".join(facts.values()).split()
    assert not {getpass.getuser(), socket.gethostname()} & set(words)
    assert not any("/" in word for word in words)
