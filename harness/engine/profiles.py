"""Batch sizes and kernel choices for each device type.

None depends on the machine's load or on earlier calls, so a resumed run gives the same numbers.
"""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

CPU_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class DeviceProfile:
    """The limits that suit one type of device.

    batches_at_once: locked batches that the runner joins into one call
    max_tree_nodes:  nodes in a tree whose keys and values are dropped after each layer
    chunk_rows:      nodes in one call of a decoder layer
    min_path_rows:   consecutive nodes of one path that get a call of their own, with no mask
    head_logits:     logits in one call of the output head
    reduced_logits:  logits that are reduced together; on a CPU they must fit in its cache
    max_slots:       sequences in one decoding step
    width_block:     cache columns by which a decoding step's shape grows, at least
    padded_tokens:   tokens in one padded forward pass
    mixed_matmul:    whether the head multiplies 16-bit operands into float32, in place of keeping
                     a float32 copy of its weight (CUDA only)
    cuda_graphs:     whether decoding steps are replayed from CUDA graphs
    """

    batches_at_once: int
    max_tree_nodes: int
    chunk_rows: int
    min_path_rows: int
    head_logits: int
    reduced_logits: int
    max_slots: int
    width_block: int
    padded_tokens: int
    mixed_matmul: bool = False
    cuda_graphs: bool = False


PROFILES = {
    "cpu": DeviceProfile(
        batches_at_once=1,
        max_tree_nodes=16_384,
        chunk_rows=384,
        min_path_rows=192,
        head_logits=6 << 20,
        reduced_logits=1 << 17,
        max_slots=256,
        width_block=16,
        padded_tokens=1024,
    ),
    "cuda": DeviceProfile(
        batches_at_once=8,
        max_tree_nodes=65_536,
        chunk_rows=8192,
        min_path_rows=1024,
        head_logits=1 << 28,
        reduced_logits=1 << 28,
        max_slots=2048,
        width_block=64,
        padded_tokens=8192,
    ),
}


def get_profile(device: torch.device) -> DeviceProfile:
    """Return the profile of the type of `device`."""
    return PROFILES[device.type]


def compute_cache_bytes(model: PreTrainedModel) -> int:
    """Return the size limit of a tree's keys and values, and again of the decoding slots'."""
    if model.device.type == "cpu":
        return CPU_CACHE_BYTES
    # Adapters are loaded on first use, so a resumed run can hold other adapters than the first.
    parameters = (tensor for name, tensor in model.named_parameters() if "lora_" not in name)
    weight_bytes = sum(tensor.nbytes for tensor in parameters)
    return int(torch.cuda.get_device_properties(model.device).total_memory - weight_bytes) // 3
