import prereg
from tests.support import studies


def test_a_pilot_predicts_the_disk_usage_of_the_run(tmp_path, tiny_model):
    plan = studies.write_steering_study(tmp_path, tiny_model, 120, arms={"pc1": 1, "isotropic": 8})
    plan["runs"]["control"]["items"]["pilot"] = 0.3
    studies.write_plan(tmp_path, plan)
    assert prereg.check(tmp_path).runs[0].cost.basis == "CPU"
    prereg.pilot(tmp_path)
    cost = prereg.check(tmp_path).runs[0].cost
    files = studies.lock_and_run_study(tmp_path).glob("record/attempts/002-*/*/*")
    assert cost.basis == "pilot"
    assert 0.3 < cost.bytes / sum(path.stat().st_size for path in files) < 3


def test_time_grows_with_the_size_in_a_models_name(tmp_path):
    costs = []
    for name in ("any/model-7B", "any/model-700m", "any/model"):
        studies.write_steering_study(tmp_path, name, 120, arms={"pc1": 1, "isotropic": 200})
        costs.append(prereg.check(tmp_path).runs[0].cost.seconds)
    assert 5 < costs[0] / costs[1] <= 10
    assert costs[2] is None
