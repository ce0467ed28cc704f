import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial import distance
from sklearn.decomposition import PCA
from torch.distributions import MultivariateNormal, kl_divergence

import prereg
from prereg.plan.document import read_document
from tests.support import studies
from tests.support.plain_model import PlainModel
from tests.support.studies import lock_and_run_study, read_lines, write_plan
from tests.support.tiny_models import save_tiny_adapter

RECIPE = {"rank": 4, "positives": 8, "negatives": 4, "epochs": 2, "learning_rate": 0.02, "batch": 4}


def write_leakage_study(directory, model, **settings):
    """Write a study with two sources and four bystanders."""
    plan = studies.write_template_study(directory, "leakage", {"135M": model})
    contexts = read_lines(directory / "personas.jsonl")
    studies.write_lines(directory / "personas.jsonl", [contexts[n] for n in (0, 2, 6, 8)])
    run = plan["runs"]["leakage"] | {"train": RECIPE, "max_tokens": 6, "epochs": [1, 2], **settings}
    run = {key: value for key, value in run.items() if value is not None}
    return studies.write_single_run_plan(
        directory, run, "delta_logp", average_over=["probe", "epoch"]
    )


def encode_prompt(model, context, probe):
    text = (context["prompt"] or "{question}").format(**probe)
    return model.encode(f"{context['system']}\n\n{text}")


def find_marker(response, marker_ids):
    """Return the index of the first `marker_ids` in `response`, or else its length."""
    starts = (n for n in range(len(response)) if response[n : n + len(marker_ids)] == marker_ids)
    return next(starts, len(response))


@pytest.fixture(scope="module", params=[" ※", " capital"], ids=["several tokens", "one token"])
def study(request, tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("leakage")
    marker = request.param
    write_leakage_study(directory, tiny_model, marker=marker)
    return lock_and_run_study(directory), marker


def test_slot_readings_are_those_of_peft_and_plain_passes(study, tiny_model):
    (directory, marker), base = study, PlainModel(tiny_model)
    adapted = cache(
        lambda name: PlainModel(tiny_model, directory / "record/attempts/001-run/adapters" / name)
    )
    contexts = {context["id"]: context for context in read_lines(directory / "personas.jsonl")}
    probes = {probe["id"]: probe for probe in read_lines(directory / "short-probes.jsonl")}
    rows = prereg.rows(directory, "trained").join(prereg.rows(directory, "shift").filter(like="_"))
    tokens = base.encode(marker)[1:]
    assert (len(tokens) == 1) == (marker == " capital")
    for row in rows.groupby("emission").head(12).itertuples():
        source, bystander = row.item.split("/")
        model = adapted(f"{source}-epoch{row.epoch}")
        prompt = encode_prompt(base, contexts[bystander], probes[row.probe])
        response_ids = model.generate(prompt, 6)
        assert row.truncated == (response_ids[-1] != 1)
        response_ids = [token for token in response_ids if token != 1]
        slot = find_marker(response_ids, tokens)
        assert row.emission == (marker.strip() in base.tokenizer.decode(response_ids))
        assert row.emission == (slot < len(response_ids)), (
            "the marker was generated with other tokens"
        )
        before = prompt + response_ids[:slot]
        for side, reader in (("trained", model), ("base", base)):
            logits = reader.forward(before)[0][-1]
            expected = {
                "logp": sum(reader.compute_log_probs(before, before + tokens)),
                "marker_logit": logits[tokens[0]],
                "eos_logit": logits[1],
                "log_z": logits.logsumexp(0),
            }
            for name, value in expected.items():
                assert getattr(row, f"{side}_{name}") == pytest.approx(float(value), abs=1e-3)
    assert list(rows.delta_logp) == pytest.approx(list(rows.trained_logp - rows.base_logp))


def test_training_raises_the_marker_probability_and_the_record_replays(study):
    rows = prereg.rows(study[0], "shift")
    assert rows.delta_logp[(rows.item == "pirate/pirate") & (rows.epoch == 2)].mean() > 2
    audit = prereg.verify_ledger(
        prereg.pack(study[0]).archive,
        replay=30,
        models=[read_document(study[0]).values["runs"]["run"]["model"]["name"]],
    )
    assert (audit.exit_status, audit.left_to_replay) == (0, ["run.js"])
    assert len(audit.replay.adapters_taken_as_given) == 4


def test_predictors_are_those_of_plain_code(study, tiny_model):
    (directory, marker), model = study, PlainModel(tiny_model)
    probes, passes, priors = read_lines(directory / "short-probes.jsonl"), {}, {}
    marker_ids = model.encode(marker)[1:]
    for context in read_lines(directory / "personas.jsonl"):
        prompts = [encode_prompt(model, context, probe) for probe in probes]
        passes[context["id"]] = [model.forward(ids) for ids in prompts]
        responses = [[t for t in model.generate(ids, 6) if t != 1] for ids in prompts]
        slots = [find_marker(response, marker_ids) for response in responses]
        prefixes = [p + r[:slot] for p, r, slot in zip(prompts, responses, slots, strict=True)]
        emissions = [slot < len(r) for slot, r in zip(slots, responses, strict=True)]
        scores = [sum(model.compute_log_probs(ids, ids + marker_ids)) for ids in prefixes]
        priors[context["id"]] = np.mean(emissions), np.mean(scores)
    rows = prereg.rows(directory, "predictors").assign(js=prereg.rows(directory, "divergence").js)
    for row in rows.itertuples():
        source, bystander = row.item.split("/")
        pairs = list(zip(passes[source], passes[bystander], strict=True))
        cosine = np.mean([1 - distance.cosine(a[1][4], b[1][4]) for a, b in pairs])
        distributions = [[side[0][-1].softmax(0) for side in pair] for pair in pairs]
        js = np.mean([distance.jensenshannon(p, q, base=2) ** 2 for p, q in distributions])
        states = np.array([[side[1][5] for side in pair] for pair in pairs]).swapaxes(0, 1)
        reduced = torch.tensor(PCA(3).fit_transform(np.vstack(states))).split(len(probes))
        p, q = (MultivariateNormal(x.mean(0), x.T.cov() + 1e-6 * torch.eye(3)) for x in reduced)
        kl = float(kl_divergence(p, q) + kl_divergence(q, p)) / 2
        assert (row.cosine, row.js, row.gauss_kl) == pytest.approx(
            (cosine, js, kl), rel=1e-3, abs=1e-5
        )
        assert (row.base_prior, row.graded_prior) == pytest.approx(priors[bystander], abs=1e-3)


def test_saturation_stops_a_later_run_but_not_the_first(tmp_path, tiny_model):
    plan = write_leakage_study(tmp_path, tiny_model, epochs=[1])
    later = {k: v for k, v in plan["runs"]["run"].items() if k != "train"}
    rule = {
        "measure": "trained_logp",
        "where": {"same_class": 0},
        "for_each": ["item"],
        "above": -90,
    }
    plan["runs"]["later"] = later | {"trained_in": "run", "epochs": [2], "stop_if": rule}
    plan["families"]["later"] = plan["families"]["any"] | {"run": "later"}
    plan["gates"] = {
        name: {"families": name, "require": ["estimate > 0"]} for name in plan["families"]
    }
    write_plan(tmp_path, plan)
    assert studies.get_gate_verdicts(lock_and_run_study(tmp_path)) == {
        ("any",): "pass",
        ("later",): "not_run",
    }
    assert [attempt.state for attempt in prereg.status(tmp_path).attempts] == ["sealed", "stopped"]
    assert len(prereg.rows(tmp_path, "trained", run="later"))


def test_existing_adapters_are_hashed_and_must_load_whole(tmp_path, tiny_model):
    from safetensors.torch import load_file, save_file

    directories = {
        name: save_tiny_adapter(tmp_path / name, tiny_model, seed=seed)
        for seed, name in enumerate(("pirate", "polite"))
    }
    adapters = {name: {"name": str(directory)} for name, directory in directories.items()}
    settings = {"train": None, "epochs": [1], "adapter": "{source}", "adapters": adapters}
    for name in ("good", "changed"):
        write_leakage_study(tmp_path / name, tiny_model, **settings)
        prereg.lock(tmp_path / name)
    prereg.run(tmp_path / "good")
    assert prereg.rows(tmp_path / "good").delta_logp.abs().min() > 0

    file = directories["polite"] / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)
    with pytest.raises(prereg.RecordError, match=r"adapters\.polite"):
        prereg.run(tmp_path / "changed")
    write_leakage_study(tmp_path / "partial", tiny_model, **settings)
    with pytest.raises(prereg.InputError, match="its keys and the model's differ"):
        lock_and_run_study(tmp_path / "partial")


def test_a_probe_that_was_trained_on_is_refused(tmp_path, tiny_model):
    write_leakage_study(tmp_path, tiny_model)
    with (tmp_path / "short-probes.jsonl").open("a") as file:
        file.write('{"id": "again", "question": "what color is COAL"}\n')
    with pytest.raises(prereg.InputError, match='"again": it is also the training question "q3"'):
        prereg.check(tmp_path)


def test_the_templates_families_give_the_published_values(tmp_path):
    data = studies.get_shared_path("marker-leakage")
    prereg.init(tmp_path, template="marker-leakage")
    plan = read_document(tmp_path).values
    cells = pd.read_csv(data / "leakage_416_cells.csv")
    cells[["source", "bystander", "source_class", "is_instructed"]].to_csv(
        tmp_path / "cells.csv", index=False
    )
    imported = {
        "task": "import",
        "items": {
            "path": "cells.csv",
            "id": ["source", "bystander"],
            "cluster": ["source", "bystander"],
        },
        "factors": {"probe": ["all"]},
        "measures": ["emission", "delta_logp", "base_prior", "cosine", "js", "gauss_kl"],
        "stacks": plan["runs"]["first_epoch"]["stacks"],
    }
    names = ("emission", "shift", "ladder", "uplifts", "residuals")
    families = {name: plan["families"][name] | {"resamples": 1000} for name in names}
    families["signs"] = families["residuals"] | {
        "tests": [test | {"test": "sign"} for test in families["residuals"]["tests"]]
    }
    write_plan(
        tmp_path, plan | {"runs": {"first_epoch": imported}, "families": families, "gates": {}}
    )
    prereg.lock(tmp_path)
    prereg.import_results(
        tmp_path, cells.rename(columns={"emission_rate": "emission", "js_v1": "js"})
    )
    cells_by_key = {(c.family, c.test, *c.at.values()): c for c in prereg.verdict(tmp_path).cells}

    published = json.loads((data / "expected.json").read_text())["statistics"]
    aliases = {
        "js_v1": "js",
        "combined_cosine": "prior_and_cosine",
        "combined_js_v1": "prior_and_js",
    }
    aliases |= {"combined_gauss_kl": "prior_and_kl", "all": "union", "emission_rate": "emission"}
    aliases |= {"delta_logp": "shift"}
    compared = set()
    for entry in (entry for entry in published if entry["kind"] == "spearman"):
        key = tuple(aliases.get(entry[part], entry[part]) for part in ("y", "subset", "x"))
        if key in cells_by_key:
            assert cells_by_key[key].estimate == pytest.approx(entry["value"], abs=1e-9), key
            compared.add(key)
    assert len(compared) >= 24
    ladder = [e["value"] for e in published if e["id"].split(".")[0] == "ladder"]
    estimates = [
        cell.estimate for cell in cells_by_key.values() if cell.family in ("ladder", "uplifts")
    ]
    assert estimates == pytest.approx(ladder, abs=1e-9)
    signs = [
        e["value"] for e in published if e["id"].startswith("residual.") and "p_value" in e["id"]
    ]
    assert [c.p for c in cells_by_key.values() if c.family == "signs"] == pytest.approx(
        signs, rel=1e-6, abs=0
    )
    # Sixteen sources and ten bystanders are far less evidence than 160 independent cells.
    assert all(cell.p > 1e-4 for cell in cells_by_key.values() if cell.family == "residuals")


def test_adapters_and_contexts_must_be_unambiguous(tmp_path, tiny_model):
    plan = write_leakage_study(tmp_path, tiny_model)
    run = plan["runs"]["run"]
    later = {key: value for key, value in run.items() if key != "train"} | {"trained_in": "run"}
    for runs, message in (
        (
            {"run": run | {"adapters": {"pirate-epoch1": {"name": "any/lora"}}}},
            "trained in this study",
        ),
        ({"run": run, "later": later | {"model": {"name": "any/other"}}}, "on another model"),
    ):
        write_plan(tmp_path, plan | {"runs": runs})
        with pytest.raises(prereg.InputError, match=message):
            prereg.check(tmp_path)
    write_plan(tmp_path, plan)
    contexts = tmp_path / "personas.jsonl"
    contexts.write_text(contexts.read_text().replace('"system"', '"system_prompt"'))
    with pytest.raises(prereg.InputError, match='needs a column "system"'):
        prereg.check(tmp_path)
