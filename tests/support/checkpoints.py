"""Edit saved checkpoints, and compute logits to compare them by."""

import json

import torch
from safetensors.torch import load_file, save_file


def compute_logits(model):
    return model(input_ids=torch.tensor([[0, 5, 6, 7]], device=model.device)).logits


def rewrite_weights(path, transform):
    weights = {key: value.clone() for key, value in load_file(path).items()}
    save_file(transform(weights), path, metadata={"format": "pt"})


def omit_keys(substring):
    """Return a transform for `rewrite_weights` that drops the keys containing `substring`."""
    return lambda weights: {key: value for key, value in weights.items() if substring not in key}


def update_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def move_weights_to_shard(directory, shard_name):
    """Move model.safetensors to the relative path `shard_name`, and write an index for it."""
    weight_map = dict.fromkeys(load_file(directory / "model.safetensors"), shard_name)
    (directory / shard_name).parent.mkdir(exist_ok=True)
    (directory / "model.safetensors").rename(directory / shard_name)
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
