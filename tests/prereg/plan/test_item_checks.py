import gzip
import json

import pytest

import prereg
from prereg.plan import compiler
from tests.support.studies import write_lines, write_plan

TOPICS = ["easy", "hard"]
MISSPELLED_TOPICS = ["easy", "hard", "EASY", "hard"]


def build_items(topics=TOPICS):
    return [
        {"id": f"q{index}", "meta": {"topic": topics[index % len(topics)], "group": index // 2}}
        for index in range(24)
    ]


def write_study(study, topics=TOPICS, item_keys=None, models=("a", "b"), **test_keys):
    write_lines(study / "items.jsonl", build_items(topics))
    run = {"task": "import", "factors": {"model": list(models)}, "measures": ["correct"]}
    run["items"] = {"path": "items.jsonl", **(item_keys or {})}
    test = {"name": "score", "measure": "correct", "where": {"model": "a"}} | test_keys
    family = {"run": "main", "tests": [test]}
    write_plan(study, {"prereg": 1, "runs": {"main": run}, "families": {"primary": family}})
    return study


def import_wide_results(study):
    """Import one column per model. Model a solves only the items with an even index."""
    rows = "".join(f"q{index};{1 - index % 2};0\n" for index in range(24))
    (study / "results.txt").write_text(f"Results\nID;A;B\n{rows}")
    prereg.import_results(study, study / "results.txt")
    return prereg.verdict(study).frame()


@pytest.mark.parametrize(
    "keys",
    [
        {"item_keys": {"cluster": "meta.topic"}},
        {"cluster": "meta.topic"},
        {"statistic_per": "meta.topic"},
        {"for_each": "meta.topic"},
        {"where": {"model": "a", "meta.topic": "easy"}},
    ],
)
def test_levels_that_differ_only_in_case_are_refused(tmp_path, keys):
    with pytest.raises(prereg.InputError, match=r'"meta.topic" has "easy" and "EASY"'):
        prereg.lock(write_study(tmp_path, MISSPELLED_TOPICS, **keys))


def test_factor_levels_that_differ_only_in_case_are_refused(tmp_path):
    with pytest.raises(prereg.InputError, match='"model" has "a" and "A"'):
        prereg.lock(write_study(tmp_path, models=("a", "A")))


def test_levels_that_no_test_selects_may_differ_in_case(tmp_path):
    prereg.lock(
        write_study(tmp_path, MISSPELLED_TOPICS, where={"model": "a", "meta.topic": "hard"})
    )
    assert import_wide_results(tmp_path)["n"].tolist() == [12]


def test_an_existing_lock_is_not_checked_again(tmp_path, monkeypatch):
    write_study(tmp_path, MISSPELLED_TOPICS, for_each="meta.topic")
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "check_new_items", lambda *arguments: None)
        prereg.lock(tmp_path)
    assert import_wide_results(tmp_path)["n"].tolist() == [6, 12, 6]


@pytest.mark.parametrize("id_column", ["id", "row"])
def test_a_totals_row_is_not_locked_as_an_item(tmp_path, id_column):
    write_study(tmp_path, item_keys={"id": id_column})
    write_lines(tmp_path / "items.jsonl", [*build_items(), {"id": "Total"}])
    with pytest.raises(prereg.InputError, match="totals row"):
        prereg.lock(tmp_path)


def test_stray_quotes_that_join_items_are_refused(tmp_path):
    write_study(tmp_path, item_keys={"path": "items.tsv"})
    texts = {3: '"To be', 7: 'about 12"'}
    rows = "".join(f"q{index}\t{texts.get(index, index)}\n" for index in range(24))
    (tmp_path / "items.tsv").write_text(f"id\ttext\n{rows}")
    with pytest.raises(prereg.InputError, match="joins several rows"):
        prereg.lock(tmp_path)


def test_nested_wrapped_and_compressed_items_reach_a_verified_verdict(tmp_path):
    item_keys = {"path": "items.json.gz", "rows_at": "splits.test", "cluster": "meta.group"}
    write_study(tmp_path, item_keys=item_keys, for_each="Meta.topic")
    document = {"splits": {"train": build_items()[:2], "test": build_items()}}
    (tmp_path / "items.json.gz").write_bytes(gzip.compress(json.dumps(document).encode()))
    prereg.lock(tmp_path)
    cells = import_wide_results(tmp_path)
    assert cells[["estimate", "n", "clusters"]].to_numpy().tolist() == [[1, 12, 12], [0, 12, 12]]
    assert prereg.verify_ledger(tmp_path).levels["consistent"] == "shown"
