"""Embedding and classifying models, in padded batches."""

from torch.nn.functional import normalize
from transformers import PreTrainedModel

from harness.engine.batches import ReadingBatch, RequestBatch
from harness.engine.logits import to_numpy
from harness.engine.padding import pad_sequences, split_batches
from harness.engine.profiles import get_profile
from harness.models import loading
from harness.spec.requests import Reading


def read_batch(model: PreTrainedModel, batch: RequestBatch) -> ReadingBatch:
    """Return the embedding or the class log-probabilities of each prompt of `batch`."""
    pad_token = getattr(model.config, "pad_token_id", None)
    end_token = getattr(model.config, "eos_token_id", None)
    requests, readings = list(batch), {}
    for group in split_batches(
        requests,
        get_length=lambda request: len(request.prompt),
        # BART's classifier needs the same number of end tokens in each row of a batch.
        get_group=lambda request: request.prompt.count(end_token),
        # Without a padding token, a classifier cannot find the end of a row.
        max_tokens=0 if pad_token is None else get_profile(model.device).padded_tokens,
    ):
        prompts = [request.prompt for request in group]
        inputs = pad_sequences(prompts, pad_token or 0, "right", model.device)
        output = model(**inputs)
        if loading.get_model_kind(model) == "classifier":
            name, rows = "classes", output.logits.float().log_softmax(1)
        else:
            mask = inputs["attention_mask"][:, :, None]
            name, rows = "embedding", normalize((output.last_hidden_state.float() * mask).sum(1))
        for request, row in zip(group, to_numpy(rows), strict=True):
            readings[request] = Reading(arrays={name: row})
    return ReadingBatch.from_readings([readings[request] for request in requests])
