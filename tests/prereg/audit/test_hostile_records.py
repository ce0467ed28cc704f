"""A record is untrusted. Each of these is refused in seconds, under a memory limit."""

import os
import resource
import stat
import zipfile

import pytest

import prereg
from tests.support import studies
from tests.support.forgery import Forgery

MAX_MEMORY_BYTES = 3 * 2**30
TASK = """
import pathlib
import prereg

pathlib.Path({flag!r}).touch()

class Nothing(prereg.Task):
    def stages(self):
        return [prereg.Stage(name="only", measures=("one",), measure=lambda *_: {{"one": 1}})]
"""


def run_with_memory_limit(*arguments):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))

    process = studies.run_command(*arguments, preexec_fn=limit_memory, timeout=60)
    assert "Traceback" not in process.stderr
    return process.returncode, process.stderr


@pytest.fixture
def study(tmp_path):
    studies.write_compare_study(tmp_path / "study")
    prereg.lock(tmp_path / "study")
    prereg.import_results(
        tmp_path / "study", studies.write_csv(tmp_path / "r.csv", studies.generate_compare_rows(1))
    )
    return tmp_path / "study"


def build_link_member(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


@pytest.mark.parametrize(
    ("member", "size", "message"),
    [
        ("record/../../escaped", 1, "leaves its directory"),
        ("/escaped", 1, "leaves its directory"),
        (build_link_member("record/data/link"), 1, "link"),
        ("record/data/bomb", 2**27, "expands to more than"),
    ],
)
def test_a_malicious_archive_is_refused(study, member, size, message):
    archive = prereg.pack(study).archive
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr(member, bytes(size))
    status, error = run_with_memory_limit("verify-ledger", archive)
    assert (status, message in error) == (1, True)


@pytest.mark.parametrize("create_file", [lambda path: path.symlink_to(os.devnull), os.mkfifo])
def test_links_and_pipes_are_never_opened(study, create_file):
    path = next(study.glob("record/data/*"))
    path.unlink()
    create_file(path)
    assert "a link or a device" in prereg.verify_ledger(study).notes["intact"]


def test_a_journal_cannot_name_a_file_outside_the_record(study):
    forgery = Forgery(study)
    forgery.entries[0]["files"]["../outside"] = ""
    forgery.files["../outside"] = b"secret"
    assert "missing" in prereg.verify_ledger(forgery.write_record()).notes["intact"]


@pytest.mark.parametrize("factors", [2, 4])
def test_a_grid_of_a_trillion_rows_is_refused(study, factors):
    def enlarge_grid(lock):
        levels = list(range(3000 if factors == 2 else 1000))
        lock["runs"]["eval"]["stages"][0]["grid"]["blocks"][0] = {
            f"f{n}": levels for n in range(factors)
        }
        lock["runs"]["eval"]["stages"][0]["grid"]["blocks"][0]["model"] = ["a", "b"][: factors // 2]

    Forgery(study).edit_lock(enlarge_grid).write_record()
    for arguments in (["verify-ledger"], ["prereg", "verdict"]):
        assert run_with_memory_limit(*arguments, study)[0] == 1


def test_a_journal_that_claims_more_rows_than_its_part_has(study):
    def enlarge_grid(lock):
        lock["runs"]["eval"]["stages"][0]["grid"]["blocks"][0] |= {
            "x": [*range(2000)],
            "y": [*range(2000)],
        }

    forgery = Forgery(study).edit_lock(enlarge_grid)
    forgery.entries[-1]["event"]["spans"][0]["stop"] = 48 * 2 * 2000 * 2000
    forgery.write_record()
    for arguments in (["verify-ledger"], ["prereg", "verdict"]):
        status, error = run_with_memory_limit(*arguments, study)
        assert (status, "has 96 rows" in error) == (1, True)


def test_a_plan_of_nested_aliases_is_refused(study):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '0'] * 9)}]" for n in range(12)]
    (study / "prereg.yaml").write_text("\n".join(lines))
    status, error = run_with_memory_limit("prereg", "check", study)
    assert (status, "aliases" in error) == (2, True)
    assert run_with_memory_limit("verify-ledger", study)[0] == 0


def test_task_code_runs_only_when_trusted(tmp_path, tiny_model):
    marker_path, study = tmp_path / "ran", tmp_path / "study"
    studies.write_compare_study(study)
    (study / "task.py").write_text(TASK.format(flag=str(marker_path)))
    items = {"path": "items.csv", "id": "item"}
    studies.write_single_run_plan(
        study, {"task": "task.py", "model": {"name": str(tiny_model)}, "items": items}, "one"
    )
    studies.lock_and_run_study(study)
    marker_path.unlink()
    for command in (prereg.verdict, prereg.status, prereg.report, prereg.pack):
        command(study)
    audit = prereg.verify_ledger(study, replay=3)
    assert (audit.levels["consistent"], audit.exit_status) == ("not_checked", 2)
    assert not marker_path.exists()
    assert prereg.verify_ledger(study, replay=3, trust_task_code=True).exit_status == 0
    assert marker_path.exists()


def test_a_report_does_not_write_through_a_link(study, tmp_path):
    (tmp_path / "target").write_text("kept")
    (study / "report").mkdir()
    (study / "report/index.html").symlink_to(tmp_path / "target")
    prereg.report(study)
    assert (tmp_path / "target").read_text() == "kept"
