"""Signatures, made with real SSH keys and checked against ssh-keygen itself."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import prereg
from tests.support import studies
from tests.support.docs_examples import run_command
from tests.support.forgery import Forgery

pytestmark = pytest.mark.skipif(
    not shutil.which("ssh-keygen"), reason="ssh-keygen is not installed"
)


def create_key(directory, principal):
    """Return a new private key file, and an allowed-signers file that lists only that key."""
    key, signers = directory / principal, directory / f"{principal}-signers"
    arguments = ["-q", "-t", "ed25519", "-N", "", "-C", "user@private-host", "-f", key]
    subprocess.run(["ssh-keygen", *arguments], check=True)
    signers.write_text(f"{principal} {Path(f'{key}.pub').read_text()}")
    return key, signers


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    return create_key(tmp_path_factory.mktemp("keys"), "author")


def import_study(study, **lock_options):
    plan = studies.write_compare_study(study)
    prereg.lock(study, **lock_options)
    results = studies.write_csv(study / "results.csv", studies.generate_compare_rows(1))
    prereg.import_results(study, results)
    return plan


def audit_signatures(path, signers):
    audit = prereg.verify_ledger(path, allowed_signers=signers)
    return audit.levels["signed"], audit.exit_status


def test_results_are_signed_only_once_the_head_is(tmp_path, author):
    key, signers = author
    studies.write_compare_study(tmp_path / "plan")
    prereg.lock(tmp_path / "plan", sign=key)
    assert audit_signatures(tmp_path / "plan", signers) == ("shown", 0)

    plan = import_study(tmp_path / "study", sign=key)
    studies.write_plan(tmp_path / "study", plan | {"title": "Amended"})
    assert run_command(f"prereg amend {tmp_path}/study --reason title --sign {key}")[0] == 0
    assert audit_signatures(tmp_path / "study", signers) == ("not_checked", 2)
    archive = prereg.pack(tmp_path / "study", sign=key).archive
    status, output, _ = run_command(f"verify-ledger {archive} --allowed-signers {signers}")
    assert (status, output.count("by author")) == (0, 3)
    assert (
        "head by author" in Path(prereg.report(archive, allowed_signers=signers).page).read_text()
    )
    assert audit_signatures(archive, create_key(tmp_path, "untrusted")[1]) == ("failed", 1)
    assert prereg.verify_ledger(archive).exit_status == 0
    assert b"private-host" not in Path(archive).read_bytes()


def test_a_blind_study_is_signed_later_and_ssh_keygen_verifies_it(tmp_path, author):
    key, signers = author
    import_study(tmp_path)
    with pytest.raises(prereg.RecordError, match="pack --sign"):
        prereg.lock(tmp_path, sign=key)
    packed = prereg.pack(tmp_path, sign=key)
    assert audit_signatures(packed.archive, signers) == ("shown", 0)
    signature = zipfile.ZipFile(packed.archive).extract("head.sig", tmp_path / "unpacked")
    arguments = [
        "-Y",
        "verify",
        "-f",
        signers,
        "-I",
        "author",
        "-n",
        "prereg-audit",
        "-s",
        signature,
    ]
    assert subprocess.run(["ssh-keygen", *arguments], input=packed.record.encode()).returncode == 0


@pytest.mark.parametrize("garbled", [False, True])
def test_a_signature_does_not_cover_a_rewritten_record(tmp_path, author, garbled):
    key, signers = author
    import_study(tmp_path / "study")
    shutil.unpack_archive(prereg.pack(tmp_path / "study", sign=key).archive, tmp_path / "copy")
    assert audit_signatures(tmp_path / "copy", signers) == ("shown", 0)
    (tmp_path / "copy/verdict.json").unlink()
    if garbled:
        (tmp_path / "copy/head.sig").write_bytes(b"\xff" * 100)
    else:
        Forgery(tmp_path / "copy").edit_lock(lambda lock: lock.update(title="Other")).write_record()
    assert audit_signatures(tmp_path / "copy", signers) == ("failed", 1)


def test_a_missing_key_or_signers_file_changes_nothing(tmp_path):
    studies.write_compare_study(tmp_path)
    before = studies.read_snapshot(tmp_path)
    status, _, message = run_command(f"prereg lock {tmp_path} --sign {tmp_path}/absent")
    assert (status, "cannot sign" in message) == (2, True)
    assert studies.read_snapshot(tmp_path) == before
    with pytest.raises(prereg.InputError, match="--allowed-signers"):
        prereg.verify_ledger(tmp_path, allowed_signers=tmp_path / "absent")
