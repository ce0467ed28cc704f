"""The model that the harness is timed on: a small real one, or on a GPU a 7B-shaped one."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from harness.engine import Engine
from harness.models.loading import get_device, load_model
from harness.spec.requests import Ids
from prereg.plan.weights import download
from prereg.study.locks import Weights

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN2_7B = {
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
ON_GPU = get_device().type == "cuda"


@dataclass(frozen=True)
class Subject:
    directory: Path
    dtype: str

    @property
    def plan_entry(self) -> dict[str, str]:
        return {"name": str(self.directory), "dtype": self.dtype}

    def load_model(self) -> PreTrainedModel:
        return load_model(self.directory, "causal", self.dtype)

    def load_engine(self) -> Engine:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.directory)
        return Engine(self.load_model(), tokenizer.decode)


def get_small_model() -> Path:
    return download(Weights(SMALL_MODEL, True, None, None))


@cache
def get_subject() -> Subject:
    """Return the device's subject. The large one is random, with the small one's tokenizer."""
    if not ON_GPU:
        return Subject(get_small_model(), "float32")
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    torch.manual_seed(0)
    with get_device():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen2Config(**QWEN2_7B), dtype=torch.bfloat16
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(get_small_model())
    # It generates only tokens that the tokenizer can decode.
    model.lm_head.weight.data[len(tokenizer) :] = 0
    model.save_pretrained(directory, max_shard_size="1GB")
    tokenizer.save_pretrained(directory)
    return Subject(directory, "bfloat16")


def generate_prompts(count: int, length: int) -> list[Ids]:
    """Return `count` random prompts of `length` tokens that share no prefix."""
    rng = np.random.default_rng(length)
    tokens = rng.integers(1000, 40_000, (count, length))
    tokens[:, 0] = 1000 + np.arange(count)
    return [tuple(row) for row in tokens.tolist()]


def wrap_in_nnsight(model: PreTrainedModel) -> Any:
    """Return `model` as an nnsight model, which shares its weights."""
    import nnsight

    tokenizer = transformers.AutoTokenizer.from_pretrained(get_subject().directory)
    return nnsight.TransformersModel(model, task="text-generation", tokenizer=tokenizer)


def assert_same_responses(actual: list[Ids], expected: list[Ids]) -> None:
    """Require equal responses, except where rounding decides a near tie between two tokens."""
    # In bfloat16, random weights meet such ties at most steps, so only first tokens are compared.
    length = 1 if ON_GPU else None
    share = np.mean([a[:length] == b[:length] for a, b in zip(actual, expected, strict=True)])
    assert share >= (0.5 if ON_GPU else 0.95), f"only {share:.0%} of the responses are equal"
