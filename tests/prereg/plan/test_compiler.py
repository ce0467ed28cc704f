import json
import re

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

import prereg
from prereg.plan.schema import build_full_schema
from tests.support.studies import (
    generate_compare_rows,
    read_snapshot,
    write_compare_study,
    write_csv,
    write_plan,
)

TEST = ("families", "primary", "tests", 0)
GATE = ("gates", "b_wins")
RUN = ("runs", "eval")


def update_plan(plan, key_path, **values):
    inner = plan
    for key in key_path:
        inner = inner[key]
    inner.update(values)
    for key in [key for key, value in values.items() if value is None]:
        del inner[key]
    return plan


@pytest.mark.parametrize(
    ("key_path", "values", "message"),
    [
        ((), {"familes": {}}, r'line \d+.*unknown key "familes".*"families"'),
        ((), {"prereg": 2}, r"line 2\b"),
        ((), {"seed": "soon"}, "whole number"),
        ((), {"seed": 2**53}, "seed"),
        (RUN, {"task": "imprt"}, '"import"'),
        (RUN, {"items": {"path": "gone.csv"}}, "no file gone.csv"),
        (RUN, {"items": {"path": "items.csv", "id": "item", "cluster": "topics"}}, '"topics"'),
        (RUN, {"factors": {"model": ["a", "b"], "shots": [0, 5]}}, 'several levels of "shots"'),
        (RUN, {"factors": {"model": ["a", "b"], "score": [1]}}, '"score"'),
        (RUN, {"factors": {"model": ["a", "b"], "topic": ["t0"]}}, '"topic"'),
        (RUN, {"factors": {"model": ["a", "b"], "run": [1, 2]}}, '"run"'),
        (RUN, {"stacks": {"both": ["score", "model"]}}, '"model" is neither'),
        (TEST[:2], {"run": "evl"}, 'no run "evl".*"eval"'),
        (TEST[:2], {"alpha": 5}, "0.5"),
        (TEST[:2], {"correct_within": "topic"}, "to correct within"),
        (TEST, {"measure": "scor"}, '"scor" is no.*"score"'),
        (TEST, {"measure": None}, 'one "measure"'),
        (TEST, {"measure": "model"}, "measure"),
        (TEST, {"statistic": "meen"}, '"mean"'),
        (TEST, {"statistic": "auc"}, 'needs "label"'),
        (TEST, {"label": "topic"}, 'takes no "label"'),
        (TEST, {"interval": "bca"}, 'no interval "bca"'),
        (TEST, {"where": {"model": "c"}}, 'no level "c"'),
        (TEST, {"where": {"model": "b", "topic": "t99"}}, 'no item has topic "t99"'),
        (TEST, {"where": {"model": ["a", "b"]}}, 'several levels of "model"'),
        (TEST, {"where": {"model": {"not": ["a", "b"]}}}, "no row has"),
        (TEST, {"where": None, "minus": None}, 'several levels of "model"'),
        (TEST, {"minus": {"model": "b"}}, "from itself"),
        (TEST, {"minus": {"model": ["a", "a"]}}, r"line \d+"),
        (TEST, {"for_each": "model"}, "both `where` and `for_each`"),
        (TEST, {"average_over": "topic"}, "takes factors"),
        (TEST, {"cluster": "model"}, "no column of items.csv"),
        (TEST, {"missing": "ignore"}, "error, drop, or"),
        (TEST, {"test": "none"}, "has no p_adjusted"),
        (TEST, {"where": {"model": "b", "topic": ["t0", "t1"]}}, "least p_adjusted is 0.5"),
        (GATE, {"families": "primry"}, '"primary"'),
        (GATE, {"tests": "gian"}, '"gain"'),
        (GATE, {"require": ["estimate = 0"]}, "expected a condition"),
        (GATE, {"require": ["__import__('os') > 0"]}, "expected a condition"),
        (GATE, {"require": ["ci_lo > 0"]}, '"ci_low"'),
        (GATE, {"require": ["p < 0.0001"]}, "least p is 0.0005"),
        (GATE, {"require": ["n > 48"]}, "1 to 48"),
        (GATE, {"require": ["concordant_seeds >= 16"]}, "has no concordant_seeds"),
        (GATE, {"require": ["p < 0.05", "p > 0.5"]}, "cannot both hold"),
        (GATE, {"require": ["ci_high < 0", "ci_low > 0"]}, "cannot both hold"),
        (GATE, {"needs": "b_wins"}, "cyclic or undefined"),
        (GATE, {"for_each": "topic"}, 'no single level of "topic"'),
    ],
)
def test_invalid_plan_is_refused_with_its_location_and_writes_nothing(
    tmp_path, key_path, values, message
):
    write_plan(tmp_path, update_plan(write_compare_study(tmp_path), key_path, **values))
    before = read_snapshot(tmp_path)
    with pytest.raises(prereg.InputError, match=message) as error:
        prereg.lock(tmp_path)
    assert re.match(r"prereg\.yaml, line \d+", str(error.value))
    assert read_snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("family", "alternative", "refused"),
    [
        ({}, "two-sided", True),
        ({}, "greater", False),
        ({"correction": "benjamini-hochberg"}, "two-sided", False),
    ],
)
def test_minimum_p_depends_on_the_correction_and_alternative(
    tmp_path, family, alternative, refused
):
    """Two cells of six clusters: the least p is 2 / 64 for both sides, and 1 / 64 for one."""
    plan = write_compare_study(tmp_path, clusters=6)
    test = {"name": "level", "measure": "score", "for_each": "model", "alternative": alternative}
    write_plan(tmp_path, update_plan(plan, TEST[:2], tests=[test], **family))
    if refused:
        with pytest.raises(prereg.InputError, match=r"least p_adjusted is 0\.0625"):
            prereg.check(tmp_path)
    else:
        assert [cell.least_p_adjusted for cell in prereg.check(tmp_path).cells] == [1 / 32] * 2


def reverse_keys(value):
    if isinstance(value, dict):
        return {key: reverse_keys(value[key]) for key in reversed(value)}
    return [reverse_keys(element) for element in value] if isinstance(value, list) else value


def test_comments_key_order_and_explicit_defaults_change_no_digest(tmp_path):
    plain, rewritten = tmp_path / "plain", tmp_path / "fancy"
    write_compare_study(plain)
    plan = update_plan(
        write_compare_study(rewritten), TEST, statistic="mean", alternative="two-sided"
    )
    update_plan(plan, GATE, require=["estimate>0.0", "ci_low > 0", "p_adjusted < 5e-2"])
    with (rewritten / "prereg.yaml").open("w") as file:
        file.write("# A comment\n")
        YAML().dump(reverse_keys(update_plan(plan, TEST[:2], alpha=0.05)), file)
    assert prereg.lock(plain).lock == prereg.lock(rewritten).lock


@pytest.mark.parametrize(
    ("key_path", "values", "expected"),
    [
        ((), {"seed": 2}, "seed: 1 -> 2"),
        (GATE, {"require": ["estimate > 0"]}, "gates.b_wins.require"),
        (TEST, {"alternative": "greater"}, '"two-sided" -> "greater"'),
        (RUN, {"items": {"path": "items.csv", "id": "item"}}, "cluster"),
    ],
)
def test_a_changed_plan_imports_nothing_and_reports_the_difference(
    tmp_path, key_path, values, expected
):
    plan = write_compare_study(tmp_path)
    results = write_csv(tmp_path / "results.csv", generate_compare_rows(1))
    with pytest.raises(prereg.RecordError, match="no lock"):
        prereg.import_results(tmp_path, results, run="eval")
    prereg.lock(tmp_path)
    write_plan(tmp_path, update_plan(plan, key_path, **values))
    before = read_snapshot(tmp_path)
    with pytest.raises(prereg.RecordError, match=re.escape(expected)):
        prereg.import_results(tmp_path, results, run="eval")
    assert read_snapshot(tmp_path) == before


def test_changed_items_import_nothing(tmp_path):
    write_compare_study(tmp_path)
    prereg.lock(tmp_path)
    items = tmp_path / "items.csv"
    items.write_text(items.read_text().replace("q47,t11", "q47,t12"))
    with pytest.raises(prereg.RecordError, match=r"tables\.items\.sha256"):
        prereg.import_results(
            tmp_path, write_csv(tmp_path / "r.csv", generate_compare_rows(1)), run="eval"
        )


def test_the_published_schema_has_the_keys_of_each_task(tmp_path):
    schema = json.loads(json.dumps(build_full_schema()))
    Draft202012Validator.check_schema(schema)
    plan = write_compare_study(tmp_path)
    assert Draft202012Validator(schema).is_valid(plan)
    assert not Draft202012Validator(schema).is_valid(update_plan(plan, RUN, doses=[1]))
