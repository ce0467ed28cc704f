"""The examples of docs/interventions.md run, and give the numbers of plain hooks."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

import prereg
from tests.support import studies
from tests.support.docs_examples import run_examples
from tests.support.plain_model import PlainModel


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("interventions")
    run_examples("interventions.md", directory, {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model})
    return directory


def format_prompt(study, item_id, passage):
    items = {item["id"]: item for item in studies.read_lines(study / "example/conflicts.jsonl")}
    return f"{items[item_id][passage]}\n{items[item_id]['question']}", items[item_id]


def test_ablated_responses_match_generate_with_hooks(study, tiny_model):
    model, rows = PlainModel(tiny_model), prereg.rows(study, "responses", run="ablation")
    direction = torch.tensor(studies.load_fit(study, "states", "*-ablation")["direction"])
    direction /= direction.norm()

    def project_out(module, inputs, output):
        return output - (output @ direction)[..., None] * direction

    for row in rows[rows.direction == "fitted"].head(3).itertuples():
        prompt = model.encode(format_prompt(study, row.item, "conflict")[0])
        with ExitStack() as hooks:
            for layer in model.layers:
                hooks.enter_context(layer.register_forward_hook(project_out))
            generated = model.generate(prompt, 16)
        assert generated != model.generate(prompt, 16)
        assert row.response == model.tokenizer.decode([token for token in generated if token != 1])


def replace_state(index, state, module, inputs, output):
    output[0, index] = state


def test_patched_margins_match_plain_hooks(study, tiny_model):
    model, rows = PlainModel(tiny_model), prereg.rows(study, "patched", run="patching")
    for row in rows[rows.donor == "own"].head(9).itertuples():
        layer, position = int(float(row.depth) * 6), int(row.position)
        donor_ids = model.encode(format_prompt(study, row.item, "congruent")[0])
        donor_state = torch.tensor(model.forward(donor_ids, position=position)[1][layer]).float()
        text, item = format_prompt(study, row.item, "conflict")
        prompt = model.encode(text)

        hook = partial(replace_state, len(prompt) + position, donor_state)
        with model.layers[layer].register_forward_hook(hook):
            parametric, contextual = (
                np.sum(model.compute_log_probs(prompt, model.encode(f"{text} {item[answer]}")))
                for answer in ("parametric", "contextual")
            )
        assert row.margin == pytest.approx(parametric - contextual, abs=1e-3)
