"""Tiny random models of every architecture that must take the shared-prefix path."""

from functools import cache

import torch

from tests.support.tiny_models import build_tiny_model

LAYER_COUNT, WIDTH, VOCABULARY_SIZE = 4, 32, 360
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 24,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA4 = ALTERNATING | {
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
    "final_logit_softcapping": 5.0,
}
# The settings turn on whatever sets an architecture apart from Llama.
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    "qwen3": {},
    "olmo2": {},
    "gpt_neox": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": ALTERNATING | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.5},
    "gemma3_text": ALTERNATING,
    "gemma4_text": GEMMA4,
    "gemma4_text/shared_keys": GEMMA4 | {"num_kv_shared_layers": 2},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16},
    "mixtral": EXPERTS | {"sliding_window": 6},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24},
    "olmo3": ALTERNATING,
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    },
    "gpt_oss": ALTERNATING | EXPERTS,
}


@cache
def get_model(name, dtype=torch.float32):
    """Return the shared model for the key `name` of ARCHITECTURES. Do not modify it."""
    return build_model(name.partition("/")[0], dtype, **ARCHITECTURES[name])


def build_model(model_type, dtype=torch.float32, **settings):
    return build_tiny_model(model_type, LAYER_COUNT, **settings).to(dtype)


def decode(tokens):
    """Spell each token as one letter."""
    return "".join(chr(ord("a") + token % 26) for token in tokens)
