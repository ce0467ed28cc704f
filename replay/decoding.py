"""Generate responses with the model's own `forward` and key-value cache, and no padding."""

from collections.abc import Sequence
from itertools import batched

import torch
from transformers import PreTrainedModel

from harness.spec.requests import Decode, Ids, Request
from replay.interventions import hook_layers
from replay.token_choice import choose_token

BATCH_SIZE = 32


def generate_responses(
    model: PreTrainedModel, requests: Sequence[Request], decode: Decode
) -> dict[Request, Ids]:
    """Return the generated tokens of each of `requests`, the stopping token included."""
    responses: dict[Request, Ids] = {}
    by_length = sorted(requests, key=lambda request: len(request.prompt))
    for batch in batched(by_length, BATCH_SIZE, strict=False):
        responses |= _generate_batch(model, batch, decode)
    return responses


def _generate_batch(
    model: PreTrainedModel, batch: Sequence[Request], decode: Decode
) -> dict[Request, Ids]:
    """Advance all rows by one token per pass. A row reads the rest of a longer prompt first."""
    sequences = [list(request.prompt) for request in batch]
    responses: dict[Request, Ids] = {}
    start, stop, cache = 0, min(map(len, sequences)), None
    while len(responses) < len(batch):
        input_ids = torch.tensor([ids[start:stop] for ids in sequences], device=model.device)
        last = torch.tensor([stop - start - 1], device=model.device)
        with hook_layers(model, batch, start):
            output = model(input_ids, cache=cache, use_cache=True, logits_to_keep=last)
        last_logits = output.logits[:, -1].cpu().double().numpy()
        for request, ids, logits in zip(batch, sequences, last_logits, strict=True):
            prompt, generation = request.prompt, request.generate
            if request in responses:
                ids.append(ids[-1])
            elif generation and len(ids) == stop:
                ids.append(choose_token(logits, generation, prompt, stop - len(prompt)))
                if generation.get_stop_reason(ids[len(prompt) :], decode):
                    responses[request] = tuple(ids[len(prompt) :])
        # A model that returns no key-value cache reads the whole sequence again.
        cache = output.get("cache")
        start, stop = 0 if cache is None else stop, stop + 1
    return responses
