"""A multimodal checkpoint that is given no image runs as its text model."""

import peft
import pytest
import torch
import transformers

from harness.engine import Engine
from harness.models.loading import load_model
from harness.models.training import train_adapter
from harness.spec.requests import Example, Request, Training
from tests.harness.engine.architectures import decode
from tests.support.checkpoints import compute_logits

TEXT_CONFIG = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16}
CONFIGS = {
    "mistral3": {
        "text_config": TEXT_CONFIG | {"model_type": "mistral"},
        "vision_config": VISION_CONFIG | {"num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "qwen3_vl": {
        "text_config": TEXT_CONFIG
        | {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "mrope_section": [2, 1, 1],
            }
        },
        "vision_config": VISION_CONFIG
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
    },
}


@pytest.mark.parametrize("model_type", CONFIGS)
def test_scores_match_transformers_with_and_without_a_trained_adapter(tmp_path, model_type):
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        original = transformers.AutoModelForImageTextToText.from_config(config).eval()
    original.save_pretrained(tmp_path / "model")
    engine = Engine(load_model(tmp_path / "model", "causal", "float32"), decode)
    assert engine.path == "shared-prefix", engine.reason
    training = Training(("tuned",), [Example((0, 5), (6, 7))], 2, 4, 0.05, 1, 0)
    ((adapter_config, weights),) = train_adapter(engine.model, training)
    (tmp_path / "adapter_config.json").write_bytes(adapter_config)
    (tmp_path / "adapter_model.safetensors").write_bytes(weights)
    engine.load_adapter("tuned", tmp_path)

    logits = [
        compute_logits(original),
        compute_logits(peft.PeftModel.from_pretrained(original, tmp_path)),
    ]
    expected = [x[0].log_softmax(1)[[1, 2], [6, 7]].sum().item() for x in logits]
    readings = engine.read([Request((0, 5), ((6, 7),), adapter=name) for name in (None, "tuned")])
    assert [r.sequences[0].log_prob for r in readings] == pytest.approx(expected, abs=1e-4)
    assert expected[1] > expected[0]
