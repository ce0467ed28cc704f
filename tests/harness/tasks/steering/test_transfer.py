import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes

import prereg
from harness.tasks.steering.transfer import apply_procrustes
from tests.support import studies


def test_the_map_is_scipys_where_that_is_unique():
    random = np.random.default_rng(0)
    source, target, vectors = (random.normal(size=(n, 12)) for n in (40, 40, 3))
    rotation, _ = orthogonal_procrustes(source - source.mean(0), target - target.mean(0))
    assert apply_procrustes(source, target, vectors) == pytest.approx(vectors @ rotation)


def test_few_anchors_map_only_their_own_span_into_a_wider_model():
    random = np.random.default_rng(1)
    source, (widening, _) = random.normal(size=(6, 20)), np.linalg.qr(random.normal(size=(30, 20)))
    inside = source[0] - source[1]
    outside = np.linalg.svd(source - source.mean(0))[2][-1]
    mapped = apply_procrustes(source, 7 * source @ widening.T + 3, np.array([inside + outside]))
    assert mapped[0] == pytest.approx(widening @ inside)


def test_mapping_a_direction_into_the_same_model_changes_nothing(tmp_path, tiny_model):
    plan = studies.write_steering_study(tmp_path, tiny_model, 18, blocks=["late"])
    arms = dict.fromkeys(("aligned", "pc1", "wrong_layer", "random_map", "orthogonal_direction"), 1)
    transferred = {"task": "transfer", "fit": {"run": "control"}, "native": "control", "arms": arms}
    plan["runs"]["transferred"] = plan["runs"]["control"] | transferred
    studies.write_plan(tmp_path, plan)
    rows = prereg.rows(studies.lock_and_run_study(tmp_path), "sweep", run="transferred")
    effects = {arm: rows.effect[rows.arm == arm].to_numpy() for arm in arms}
    assert effects["aligned"] == pytest.approx(effects["pc1"], abs=1e-4)
    assert sum(np.allclose(effect, effects["pc1"], atol=1e-2) for effect in effects.values()) == 2
    assert rows.carried_share.to_numpy() == pytest.approx(1)
    fit = studies.load_fit(tmp_path, "transport", "002-*")
    assert (fit["aligned"] * fit["orthogonal"][:, 0]).sum(axis=1) == pytest.approx(0, abs=1e-5)


def test_a_frozen_direction_of_another_shape_points_to_transfer(tmp_path, tiny_models):
    plan = studies.write_steering_study(tmp_path, tiny_models["135M"], 18, blocks=["late"])
    wide = {"model": {"name": str(tiny_models["360M"])}, "fit": {"run": "control"}}
    plan["runs"]["frozen"] = plan["runs"]["control"] | wide
    studies.write_plan(tmp_path, plan)
    with pytest.raises(prereg.InputError, match="`transfer` maps"):
        studies.lock_and_run_study(tmp_path)
