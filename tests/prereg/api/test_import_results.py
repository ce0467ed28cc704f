import json
import shutil

import pandas as pd
import pytest

import prereg
from prereg.plan.document import read_document
from tests.support import studies
from tests.support.docs_examples import run_command
from tests.support.studies import (
    generate_compare_rows,
    get_shared_path,
    write_compare_study,
    write_csv,
)

HEADER = "item,model,score\n"


@pytest.fixture
def study(tmp_path):
    write_compare_study(tmp_path / "study")
    prereg.lock(tmp_path / "study")
    return tmp_path / "study"


def format_lines(separator=","):
    return [separator.join(map(str, row.values())) for row in generate_compare_rows(1)]


FILE_CONTENTS = {
    "excel.csv": ("\ufeff" + "\r\n".join([HEADER.strip(), *format_lines(), ",,", ""])).encode(),
    "spaced.csv": "\n\n".join([" item , model , score ", *format_lines(" , ")]).encode(),
    "reversed.tsv": "\n".join(["item\tmodel\tscore", *format_lines("\t")[::-1]]).encode(),
    "rows.jsonl": "\n".join(map(json.dumps, generate_compare_rows(1))).encode(),
    "rows.json": json.dumps(generate_compare_rows(1), indent=1).encode(),
    "rows.parquet": pd.DataFrame(generate_compare_rows(1)).to_parquet(),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_each_file_variant_gives_the_frames_verdict(study, tmp_path, name):
    copy = shutil.copytree(study, tmp_path / "copy")
    prereg.import_results(copy, pd.DataFrame(generate_compare_rows(1)))
    (tmp_path / name).write_bytes(FILE_CONTENTS[name])
    assert run_command(f"prereg import {study} {tmp_path / name}")[0] == 0
    assert prereg.verdict(study).cells == prereg.verdict(copy).cells


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ("q47,b,NaN", 'results.csv, row 97: "score" is NaN'),
        ("q47,b,inf", 'results.csv, row 97: "score" is inf'),
        ("q47,b,", 'results.csv, row 97: "score" is empty'),
        ("q47,a,1", 'row 97: a duplicate row for item "q47", model=a'),
        ("q047,b,1", 'row 97: the item "q047" is not in items.csv'),
        ("q47,c,1", 'row 97: "model" cannot be "c"'),
        ("", '1 of 96 rows are missing (item "q47", model=b)'),
    ],
)
def test_a_bad_row_exits_2_names_its_location_and_changes_nothing(
    study, tmp_path, last_line, message
):
    (tmp_path / "results.csv").write_text(HEADER + "\n".join([*format_lines()[:-1], last_line]))
    before = studies.read_snapshot(study)
    status, output, error = run_command(f"prereg import {study} {tmp_path / 'results.csv'}")
    assert (status, output, message in error) == (2, "", True), error
    assert studies.read_snapshot(study) == before


def test_import_needs_a_lock_that_the_data_still_match(study, tmp_path):
    rows = pd.DataFrame(generate_compare_rows(1))
    (study / "items.csv").write_text((study / "items.csv").read_text().replace("t3", "t4"))
    with pytest.raises(prereg.RecordError, match=r"tables\.items\.sha256"):
        prereg.import_results(study, rows)
    shutil.rmtree(study / "record")
    with pytest.raises(prereg.RecordError, match="no lock"):
        prereg.import_results(study, rows)


def import_log(study, log, ids, measure, **factors):
    write_csv(study / "items.csv", [{"id": name} for name in ids])
    run = {
        "task": "import",
        "items": {"path": "items.csv"},
        "measures": [measure],
        "factors": factors,
    }
    plan = studies.write_single_run_plan(study, run, measure, average_over=[*factors])
    studies.write_plan(
        study, plan | {"gates": {"any": {"families": "any", "require": ["estimate >= 0"]}}}
    )
    prereg.lock(study)
    prereg.import_results(study, log)
    return prereg.verdict(study)


@pytest.mark.parametrize(
    ("pattern", "ids", "measure", "mean"),
    [
        *(
            (f"lm-eval/qwen3-8b-{gpu}/samples*{task}*", range(20), measure, mean)
            for gpu in ("h100", "l40s")
            for task, measure, mean in (
                ("belief", "acc", 0.45),
                ("desire", "acc", 0.6),
                ("intention", "exact_match", 0.2),
            )
        ),
        ("lm-eval/llama3-8b-asdiv/samples*", range(50), "acc", 0.92),
        ("inspect/data_arc_qwen.json", range(1, 4), "choice", 1 / 3),
        ("inspect/data_arc_sonnet.json", range(1, 6), "choice", 1),
        ("inspect/log_formats.eval", [1], "match", 0),
        ("inspect/log_formats.json", [1], "match", 0),
        ("inspect/*mj7khqp*.eval", range(1, 11), "match", 0.8),
        ("inspect/log_streaming.eval", [1, 2], "match", 0.75),
    ],
)
def test_a_public_log_gives_its_mean_and_is_exploratory(tmp_path, pattern, ids, measure, mean):
    (log,) = get_shared_path(".").glob(pattern)
    factors = {"epoch": [1, 2]} if "streaming" in pattern else {}
    verdict = import_log(tmp_path, log, ids, measure, **factors)
    (cell,), (gate,) = verdict.cells, verdict.gates
    assert (cell.estimate, cell.n) == (pytest.approx(mean), len(ids))
    assert (gate.standing, gate.imported) == ("exploratory", True)


@pytest.mark.parametrize(
    ("pattern", "measure", "message"),
    [
        ("inspect/*dPiJif*.eval", "match", "incomplete"),
        ("inspect/*popularity.json", "match", "cancelled"),
        ("inspect/log_streaming.eval", "match", r"factors: \{epoch: \[1, 2\]\}"),
        ("lm-eval/qwen3-8b-h100/samples*intention*", "micro_f1", '"micro_f1"'),
    ],
)
def test_a_public_log_is_refused_by_name(tmp_path, pattern, measure, message):
    (log,) = get_shared_path(".").glob(pattern)
    with pytest.raises(prereg.InputError, match=message):
        import_log(tmp_path, log, range(20), measure)


def test_a_plan_drafted_from_a_pilot_file_does_not_confirm_on_that_file(tmp_path):
    def generate_rows(seed):
        return [
            {
                "Question_ID": f"{n:03d}",
                "subject": f"s{n % 10}",
                "system": system,
                "seed": run,
                "score": row["score"],
            }
            for run in range(1, 7)
            for n in range(40)
            for system, row in zip(
                ("no", "tuné: #2"), generate_compare_rows(2, [n], seed + 100 * run + n), strict=True
            )
        ]

    pilot, fresh = (
        write_csv(tmp_path / "pilot.csv", generate_rows(0)),
        write_csv(tmp_path / "fresh.csv", generate_rows(1000)),
    )
    for results, standing in ((pilot, "exploratory"), (fresh, "confirmatory")):
        study = tmp_path / results.stem
        assert run_command(f"prereg init {study} --from {pilot}")[0] == 0
        prereg.lock(study)
        prereg.import_results(study, results)
        (gate,) = prereg.verdict(study).gates
        assert (gate.verdict, gate.standing, gate.cell.n, gate.cell.clusters) == (
            "pass",
            standing,
            40,
            10,
        )


def test_identical_public_logs_of_one_model_are_refused(tmp_path):
    (a,), (b,) = (
        get_shared_path(f"lm-eval/qwen3-8b-{gpu}").glob("samples*belief*")
        for gpu in ("h100", "l40s")
    )
    prereg.init(tmp_path, from_file=a)
    plan = read_document(tmp_path).values
    # The 20 items are of 4 dialogues, which are too few clusters for the drafted gate.
    assert plan["runs"]["eval"]["items"]["cluster"] == "doc.dialogue_id"
    studies.write_plan(tmp_path, {key: plan[key] for key in plan.keys() - {"gates"}})
    prereg.lock(tmp_path)
    with pytest.raises(prereg.InputError, match="identical results from one model"):
        prereg.import_results(tmp_path, "model=a", a, "model=b", b)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,score\n1,0\n1,1\n2,1\n", "no column distinguishes"),
        ("id,word\n1,a\n", "no column of numbers"),
    ],
)
def test_a_file_that_suggests_no_plan_is_refused(tmp_path, content, message):
    (tmp_path / "pilot.csv").write_text(content)
    with pytest.raises(prereg.InputError, match=message):
        prereg.init(tmp_path / "study", from_file=tmp_path / "pilot.csv")
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("header", "row", "estimate"),
    [
        ("id,baseline,ours", "{n},0.25,0.75", 0.5),
        ("model,qid,source_match,latency", "old,{n:03},0,9\nours,{n:03},1,2", 1),
        ("dose,prompt,score", "10,p{n},3\n5,p{n},1", 2),
    ],
)
def test_a_draft_compares_what_the_file_does_and_recognizes_its_results(
    tmp_path, header, row, estimate
):
    pilot = tmp_path / "pilot.csv"
    pilot.write_text("\n".join([header, *(row.format(n=n) for n in range(20))]))
    prereg.init(tmp_path, from_file=pilot)
    prereg.lock(tmp_path)
    prereg.import_results(tmp_path, pd.read_csv(pilot, dtype={"qid": str})[::-1])
    (gate,) = prereg.verdict(tmp_path).gates
    assert (gate.cell.estimate, gate.cell.n, gate.standing) == (estimate, 20, "exploratory")


@pytest.mark.parametrize("tool", ["lm-eval", "inspect"])
def test_logs_of_different_questions_are_not_paired(tmp_path, tool):
    (a,), (b,) = (
        get_shared_path("lm-eval/qwen3-8b-h100").glob(f"samples*{t}*") for t in ("belief", "desire")
    )
    if tool == "inspect":
        a, b = get_shared_path("inspect/data_arc_qwen.json"), tmp_path / "other.json"
        log = json.loads(a.read_text())
        log["samples"][0]["input"] = "Another question?"
        b.write_text(json.dumps(log))
    prereg.init(tmp_path, from_file=a)
    studies.write_plan(tmp_path, read_document(tmp_path).values | {"gates": {}})
    prereg.lock(tmp_path)
    with pytest.raises(prereg.InputError, match="hold different questions"):
        prereg.import_results(tmp_path, "model=a", a, "model=b", b)


def test_seeds_can_be_compared_like_any_levels(tmp_path):
    plan = json.loads(json.dumps(write_compare_study(tmp_path)).replace('"model"', '"seed"'))
    studies.write_plan(tmp_path, plan)
    prereg.lock(tmp_path)
    prereg.import_results(
        tmp_path, pd.DataFrame(generate_compare_rows(3)).rename(columns={"model": "seed"})
    )
    assert prereg.verdict(tmp_path).confirms("b_wins")
    with pytest.raises(prereg.InputError, match="is not an archive"):
        prereg.pack(tmp_path, output=tmp_path / "prereg.yaml")
