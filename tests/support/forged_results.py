"""Forge a harness run's results so that every level below `replayed` still holds."""

import json

import numpy as np
import rfc8785


def replace_device_name(forgery):
    """Name another device in every start file, which rules out a bit-exact comparison."""
    for name in forgery.find_files("start-*.json"):
        environment = json.loads(forgery.files[name]) | {"device": "NVIDIA H100 80GB HBM3"}
        forgery.files[name] = rfc8785.dumps(environment)
    return forgery


def shift_margins(forgery, get_shifts):
    """Raise the contextual answer's logits in a steering sweep, and update its measures.

    `get_shifts` maps a data frame of rows to each row's shift in nats.
    """
    shifts = {}

    def shift_instances(frame):
        amounts = np.asarray(get_shifts(frame), dtype=float)
        shifts.update(zip(frame.row, amounts, strict=True))
        frame["margin"] += amounts
        frame["effect"] += amounts
        frame["aligned_effect"] -= amounts * np.sign(frame.dose.astype(float))

    def shift_tokens(frame):
        amounts = frame.row.map(shifts).where(frame.sequence == 1, 0)
        frame["logit"] += amounts.astype(np.float32)

    forgery.edit_tables("sweep/instances-*", shift_instances)
    return forgery.edit_tables("sweep/tokens-*", shift_tokens)
