from pathlib import Path

import pytest

import prereg
from tests.support import studies
from tests.support.docs_examples import run_command
from tests.support.forgery import Forgery
from tests.support.timestamp_authority import serve_replies, start_timestamp_authority


@pytest.fixture(scope="module")
def authority():
    with start_timestamp_authority() as server:
        yield server


def import_study(study, url):
    studies.write_compare_study(study)
    prereg.lock(study, timestamp=url)
    prereg.import_results(
        study, studies.write_csv(study / "r.csv", studies.generate_compare_rows(1))
    )


def audit_timestamps(path, root):
    audit = prereg.verify_ledger(path, trust_root=root)
    return audit.levels["anchored"], audit.exit_status


def test_both_the_lock_and_the_head_need_a_timestamp(tmp_path, authority):
    import_study(tmp_path / "both", authority.url)
    assert audit_timestamps(tmp_path / "both", authority.root) == ("not_checked", 2)
    archive = prereg.pack(tmp_path / "both", timestamp=authority.url).archive
    assert audit_timestamps(archive, authority.root) == ("shown", 0)
    report = prereg.report(archive, trust_root=authority.root)
    (time,) = report.audit.anchors.locks.values()
    assert f"authority at {time:%Y-%m-%d %H:%M:%S} UTC" in Path(report.page).read_text("utf-8")
    with start_timestamp_authority() as untrusted:
        assert audit_timestamps(archive, untrusted.root) == ("failed", 1)

    import_study(tmp_path / "late", None)
    archive = prereg.pack(tmp_path / "late", timestamp=authority.url).archive
    assert audit_timestamps(archive, authority.root) == ("not_checked", 2)


def test_a_timestamp_does_not_cover_a_rewritten_lock(tmp_path, authority):
    import_study(tmp_path, authority.url)
    forgery = Forgery(tmp_path)
    token = forgery.files[forgery.find_files("*.tsr")[0]]
    forgery.edit_lock(lambda lock: lock["gates"]["b_wins"].update(require=["estimate > -9"]))
    forgery.files |= {name: token for name in forgery.entries[0]["files"] if name.endswith(".tsr")}
    assert audit_timestamps(forgery.write_record(), authority.root) == ("failed", 1)


@pytest.mark.parametrize("answer", [(503, b""), (200, b"no token")])
def test_an_authority_that_fails_changes_nothing(tmp_path, answer):
    studies.write_compare_study(tmp_path)
    before = studies.read_snapshot(tmp_path)
    with serve_replies(lambda *_: answer) as url:
        status, _, message = run_command(f"prereg lock {tmp_path} --timestamp {url}")
    assert (status, "authority" in message) == (2, True)
    assert studies.read_snapshot(tmp_path) == before
