"""Records of an earlier release open whole, verify, replay and can be finished."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import prereg
from harness import tasks
from ledgers import formats
from prereg.cli.render import render_audit, render_verdict
from stats import catalog
from tests.support import studies

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
ARCHIVES = ("amended", "custom-task", "statistics", "steering", "timestamped")
STABLE_FIELDS = ("family", "test", "at", "n", "clusters")


def unpack_fixture(name, directory):
    shutil.unpack_archive(FIXTURES / f"{name}.zip", directory / name)
    return directory / name


def read_packed_verdict(archive):
    with zipfile.ZipFile(archive) as members:
        return json.loads(members.read("verdict.json"))


def replace_packed_verdict(archive, verdict, output_path):
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(output_path, "w") as target:
        for name in source.namelist():
            content = json.dumps(verdict) if name == "verdict.json" else source.read(name)
            target.writestr(name, content)
    return output_path


def assert_same_estimates(verdict, expected):
    for cell, expected_cell in zip(verdict.cells, expected["cells"], strict=True):
        for field in STABLE_FIELDS:
            assert getattr(cell, field) == expected_cell[field]
        assert cell.estimate == pytest.approx(expected_cell["estimate"], rel=1e-4, abs=1e-6)


@pytest.fixture(params=["this release", "a later release"])
def release(request, monkeypatch):
    """Raise every version number, as a later release would."""
    if request.param == "a later release":
        for decoders in (formats.JOURNAL_DECODERS, formats.LOCK_DECODERS):
            current = formats.get_current_format(decoders)
            monkeypatch.setitem(decoders, current + 1, decoders[current])
        for module in (catalog, tasks):
            monkeypatch.setattr(module, "VERSION", str(int(module.VERSION) + 1))


@pytest.mark.usefixtures("release")
@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_keeps_its_estimates_and_verifies(name):
    archive = FIXTURES / f"{name}.zip"
    audit = prereg.verify_ledger(archive, trust_task_code=True)
    assert [audit.levels[level] for level in ("intact", "complete", "consistent")] == ["shown"] * 3
    verdict = prereg.verdict(archive)
    assert_same_estimates(verdict, read_packed_verdict(archive))
    assert (verdict.locked_methods, verdict.methods) == ("1", catalog.VERSION)
    assert "locked with version 1" in "\n".join(render_verdict(verdict))


@pytest.mark.usefixtures("release")
@pytest.mark.parametrize("name", ["steering", "custom-task"])
def test_an_archive_replays(name, tmp_path):
    models = [unpack_fixture("model", tmp_path)]
    audit = prereg.verify_ledger(
        FIXTURES / f"{name}.zip", replay=12, models=models, trust_task_code=True
    )
    assert audit.levels["replayed"] == "shown", audit.notes


def test_estimates_that_rested_on_rounding_error_still_verify(tmp_path):
    archive = FIXTURES / "rounded-ties.zip"
    packed = read_packed_verdict(archive)
    assert packed["cells"][0]["estimate"] != pytest.approx(
        prereg.verdict(archive).cells[0].estimate
    )
    assert prereg.verify_ledger(archive).levels["consistent"] == "shown"
    packed["cells"][0]["estimate"] += 0.01
    edited = replace_packed_verdict(archive, packed, tmp_path / "edited.zip")
    assert prereg.verify_ledger(edited).levels["consistent"] == "failed"


def test_timestamps_still_verify():
    root = FIXTURES / "timestamped.pem"
    audit = prereg.verify_ledger(FIXTURES / "timestamped.zip", trust_root=root)
    assert audit.levels["anchored"] == "shown"


@pytest.mark.usefixtures("release")
def test_a_half_run_study_is_finished_with_its_standing(tmp_path):
    unpack_fixture("model", tmp_path)
    study = unpack_fixture("half-run", tmp_path)
    prereg.run(study)
    prereg.import_results(study, study / "results.csv")
    expected = json.loads((FIXTURES / "half-run.finished.verdict.json").read_text())
    verdict = prereg.verdict(study)
    assert_same_estimates(verdict, expected)
    assert verdict.lock == expected["lock"]
    assert [gate.standing for gate in verdict.gates] == ["confirmatory"] * len(expected["gates"])
    assert (
        prereg.verify_ledger(
            prereg.pack(study).archive, replay=8, models=[tmp_path / "model"]
        ).exit_status
        == 0
    )


def test_an_amendment_by_this_release_keeps_the_standing_of_unchanged_gates(tmp_path):
    unpack_fixture("model", tmp_path)
    study = unpack_fixture("half-run", tmp_path)
    prereg.import_results(study, study / "results.csv")
    plan = json.loads((study / "prereg.yaml").read_text())
    studies.write_plan(study, plan | {"title": "A new title"})
    (change,) = prereg.amend(study, reason="Add a title.").changes
    assert change.startswith("title")
    assert {gate.standing for gate in prereg.verdict(study).gates} == {"confirmatory"}


def test_results_that_a_format_1_lock_had_seen_stay_exploratory(tmp_path):
    study = unpack_fixture("seen-results", tmp_path)
    prereg.import_results(study, study / "results.csv")
    assert [gate.standing for gate in prereg.verdict(study).gates] == ["exploratory"]


def test_a_packed_verdict_of_earlier_methods_is_shown_where_it_differs(tmp_path):
    packed = read_packed_verdict(FIXTURES / "amended.zip")
    gate = next(gate for gate in packed["gates"] if gate["verdict"] == "fail")
    gate["verdict"] = "pass"
    archive = replace_packed_verdict(FIXTURES / "amended.zip", packed, tmp_path / "old.zip")
    verdict, audit = prereg.verdict(archive), prereg.verify_ledger(archive)
    assert audit.levels["consistent"] == "shown"
    assert audit.changed_gates == verdict.changed_gates
    changes = [(g.name, g.packed_verdict, g.verdict) for g in verdict.changed_gates]
    assert (gate["name"], "pass", "fail") in changes
    assert not verdict.confirms(gate["name"])
    for lines in (render_verdict(verdict), render_audit(audit)):
        assert "was packed as pass (confirmatory), and is now fail" in "\n".join(lines)


@pytest.mark.parametrize("field", ["estimate", "n", "clusters"])
def test_a_packed_verdict_of_earlier_methods_must_match_in_estimates_and_counts(field, tmp_path):
    packed = read_packed_verdict(FIXTURES / "amended.zip")
    packed["cells"][0][field] += 1
    archive = replace_packed_verdict(FIXTURES / "amended.zip", packed, tmp_path / "old.zip")
    audit = prereg.verify_ledger(archive)
    assert audit.levels["consistent"] == "failed"
    assert field in audit.notes["consistent"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda verdict: verdict.pop("methods"),
        lambda verdict: verdict.update(methods="1"),
        lambda verdict: verdict.update(methods="99"),
        lambda verdict: verdict["cells"][0].pop("ci_low"),
        lambda verdict: verdict["gates"][0].pop("borderline"),
        lambda verdict: verdict["gates"].clear(),
    ],
)
def test_a_new_packed_verdict_cannot_drop_fields_or_claim_other_methods(edit, tmp_path):
    studies.write_compare_study(tmp_path)
    prereg.lock(tmp_path)
    results = studies.write_csv(tmp_path / "results.csv", studies.generate_compare_rows(1))
    prereg.import_results(tmp_path, results)
    original = prereg.pack(tmp_path).archive
    assert prereg.verify_ledger(original).levels["consistent"] == "shown"
    packed = read_packed_verdict(original)
    edit(packed)
    archive = replace_packed_verdict(original, packed, tmp_path / "edited.zip")
    assert prereg.verify_ledger(archive).levels["consistent"] == "failed"


@pytest.mark.parametrize("version", ["journal", "lock", "statistics"])
def test_a_record_of_a_later_release_is_refused(version, tmp_path, monkeypatch):
    studies.write_compare_study(tmp_path)
    with monkeypatch.context() as later:
        if version == "statistics":
            later.setattr(catalog, "VERSION", "99")
        else:
            decoders = formats.JOURNAL_DECODERS if version == "journal" else formats.LOCK_DECODERS
            later.setitem(decoders, 99, decoders[1])
        prereg.lock(tmp_path)
    with pytest.raises(prereg.RecordError, match="Install a newer prereg-audit"):
        prereg.verdict(tmp_path)


def test_a_new_lock_records_the_package_version(tmp_path):
    studies.write_compare_study(tmp_path)
    digest = prereg.lock(tmp_path).lock
    lock = json.loads((tmp_path / f"record/locks/{digest}.json").read_text())
    assert lock["package_version"] == prereg.__version__
