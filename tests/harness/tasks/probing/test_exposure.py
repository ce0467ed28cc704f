import json
import zlib

import numpy as np
import pytest
from scipy.special import rel_entr
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import prereg
from harness.tasks.probing.exposure import LIKELIHOODS
from harness.tasks.probing.membership import PAIRED, SHORTCUTS
from tests.support import studies
from tests.support.plain_model import PlainModel
from tests.support.studies import lock_and_run_study, read_lines, write_lines, write_template_study


def enable_all_predictors(plan):
    run = plan["runs"]["exposure"]
    run |= {"predictors": [*PAIRED, *LIKELIHOODS, *SHORTCUTS], "max_tokens": 2, "batch_rows": 1}
    run |= {"layers": [2, 5], "versus": ["no_context"], "permutations": 1}
    test = {"name": "kl", "measure": "kl"}
    plan |= {"families": {"any": {"run": "exposure", "tests": [test]}}, "gates": {}}


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_models):
    directory = tmp_path_factory.mktemp("exposure")
    write_template_study(directory, "exposure", tiny_models, 30, enable_all_predictors)
    return lock_and_run_study(directory)


def read_fit_items(study):
    return json.loads(next(study.glob("record/locks/*")).read_text())["runs"]["exposure"][
        "fit_items"
    ]


def test_scores_match_reference_code(study, tiny_model):
    model, items = PlainModel(tiny_model), read_lines(study / "sayings.jsonl")
    is_training = np.isin([item["id"] for item in items], read_fit_items(study))
    labels, texts = np.array([i["label"] for i in items]), np.array([i["text"] for i in items])
    instructions = [f"Continue the text: {' '.join(text.split()[:3])}" for text in texts]
    pairs = [
        [
            model.forward(model.encode(prompt))
            for prompt in (f"Context: {text}\n{instruction}", instruction)
        ]
        for text, instruction in zip(texts, instructions, strict=True)
    ]
    shifts = np.array([a[1] - b[1] for a, b in pairs])[:, [2, 5]]
    lts = np.column_stack(
        [s @ PCA(1).fit(s[is_training]).components_[0] for s in shifts.swapaxes(0, 1)]
    )
    kl = [rel_entr(*(side[0][-1].softmax(0).numpy() for side in pair)).sum() for pair in pairs]
    log_probs = [
        model.compute_log_probs(model.encode(text)[:1], model.encode(text)) for text in texts
    ]

    def fit_probe(features, first=None):
        logistic = LogisticRegression(class_weight="balanced", tol=1e-9, max_iter=5000)
        pipeline = make_pipeline(first or StandardScaler(), logistic)
        return pipeline.fit(features[is_training], labels[is_training]).decision_function(features)

    expected = {
        "lts": fit_probe(lts),
        "l2": fit_probe(np.linalg.norm(shifts, axis=2)),
        "output_kl": fit_probe(np.array(kl)[:, None]),
        "word_tfidf": fit_probe(texts, TfidfVectorizer(token_pattern=r"\w+")),
        "character_tfidf": fit_probe(
            texts, TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5))
        ),
        "perplexity": [np.mean(values) for values in log_probs],
        "zlib": [
            np.mean(f) / len(zlib.compress(t.encode()))
            for f, t in zip(log_probs, texts, strict=True)
        ],
        "min_k": [np.mean(sorted(values)[: len(values) // 5]) for values in log_probs],
    }
    rows = prereg.rows(study).query("permutation == 0")
    for name, scores in expected.items():
        values = rows.score[rows.predictor == name].to_numpy()
        assert values == pytest.approx(np.array(scores)[~is_training], abs=1e-3), name


def test_permuted_labels_give_another_probe_and_replay(study):
    scores = prereg.rows(study).query("predictor == 'lts'").groupby("permutation").score
    assert not np.allclose(*(group.to_numpy() for _, group in scores))
    audit = prereg.verify_ledger(study, replay=20)
    assert (audit.exit_status, audit.left_to_replay) == (0, ["exposure.kl"])


def test_held_out_items_do_not_affect_a_fit(study, tmp_path, tiny_models):
    """Every held-out label flips, and every held-out text changes but one."""
    write_template_study(tmp_path, "exposure", tiny_models, 30, enable_all_predictors)
    items = read_lines(tmp_path / "sayings.jsonl")
    unchanged, *changed = [item for item in items if item["id"] not in read_fit_items(study)]
    for item in (unchanged, *changed):
        item["label"] = 1 - item["label"]
    for item in changed:
        item["text"] = f"Quite new words for {item['id']} in 2023."
    write_lines(tmp_path / "sayings.jsonl", items)
    before, after = (
        studies.load_fit(s, "likelihood") for s in (study, lock_and_run_study(tmp_path))
    )
    assert {key.rpartition("/")[2] for key in before} >= {"pc1", "mean", "scale", "weights"}
    for key, array in before.items():
        if key.startswith("scores/"):
            assert after[key][0, items.index(unchanged)] == pytest.approx(
                array[0, items.index(unchanged)]
            )
            assert not np.allclose(array, after[key], equal_nan=True)
        else:
            assert np.array_equal(array, after[key]), key


@pytest.mark.parametrize("planted", [True, False])
def test_a_planted_signal_passes_and_a_null_does_not(tmp_path, tiny_models, planted):
    """The probes read a passage that the shortcut audits do not see."""
    plan = write_template_study(tmp_path, "exposure", tiny_models)
    plan["runs"]["exposure"]["versus"] = ["no_context", "shuffled"]
    plan["gates"]["exposure"]["where"]["versus"] = "no_context"
    studies.write_plan(tmp_path, plan)
    rng, items = np.random.default_rng(0), []
    for n in range(240):
        text = " ".join(rng.choice(["sea", "blue", "one", "other", "true", "right"], 10))
        passage = "Rome is in Italy" if planted and n % 2 else "Yes or no"
        items.append({"id": n, "pair": n // 2, "label": n % 2, "text": text, "passage": passage})
    write_lines(tmp_path / "sayings.jsonl", items)
    verdicts = studies.get_gate_verdicts(lock_and_run_study(tmp_path))
    assert verdicts["no_shortcut",] == "pass"
    assert (verdicts["exposure",] == "pass") == planted


def test_the_shortcut_gate_fails_on_wikimia(tmp_path, tiny_models):
    def use_wikimia(plan):
        path = str(studies.get_shared_path("wikimia/wikimia_32.jsonl"))
        plan["runs"]["exposure"] |= {
            "items": {"path": path, "id": "row"},
            "fields": {"text": "input"},
        }

        plan["runs"]["exposure"] |= {"layers": [0], "versus": ["no_context"]}
        plan["families"]["detection"]["tests"][0]["for_each"].pop("versus")
        plan["families"].pop("lts_versus_others")

    write_template_study(tmp_path, "exposure", tiny_models, edit=use_wikimia)
    verdict = prereg.verdict(lock_and_run_study(tmp_path))
    (words,) = (c for c in verdict.cells if c.at == {"predictor": "word_tfidf"})
    assert 0.93 < words.estimate < 0.995
    assert {gate.name: gate.verdict for gate in verdict.gates} == {
        "no_shortcut": "fail",
        "exposure": "inconclusive",
    }
