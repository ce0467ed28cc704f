"""A record gives the same verdicts on every machine and in every location."""

import getpass
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import prereg
from prereg.api.pack import to_json
from tests.support import studies

BLOCK_MODULES_SCRIPT = """
import sys
for name in sys.argv.pop(1).split(","):
    sys.modules[name] = None
from prereg.cli import main, verify_ledger
{"prereg": main, "verify-ledger": verify_ledger}[sys.argv.pop(1)].main()
"""


def run_without_modules(modules, *arguments):
    command = [sys.executable, "-c", BLOCK_MODULES_SCRIPT, modules, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("study")
    studies.write_steering_study(directory, tiny_model, 24)
    return studies.lock_and_run_study(directory)


def test_the_record_alone_gives_the_same_verdict_without_torch(study, tmp_path):
    record = shutil.copytree(study / "record", tmp_path / "elsewhere")
    (record / "attempts/.DS_Store").write_bytes(b"\0")
    harness_modules = "torch,transformers,peft,huggingface_hub"
    assert run_without_modules(harness_modules, "prereg", "verdict", record, "--json") == to_json(
        prereg.verdict(study)
    )
    levels = json.loads(run_without_modules(harness_modules, "verify-ledger", record, "--json"))[
        "levels"
    ]
    assert [levels[name] for name in ("intact", "complete", "consistent")] == ["shown"] * 3


@pytest.mark.parametrize("command", ["--help", "check", "status"])
def test_quick_commands_load_neither_torch_nor_numba(study, command):
    assert run_without_modules("torch,numba", "prereg", command, study)


def test_no_public_name_loads_torch_before_it_is_called():
    code = "import sys; from prereg import *; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_git_clone_with_crlf_line_endings_matches_the_lock(study, tmp_path):
    git = ["git", "-c", "core.autocrlf=true", "-c", "user.name=x", "-c", "user.email=x@example.org"]
    shutil.copytree(study, tmp_path / "origin")
    for arguments in ("init", "add .", "commit -m record", "clone . ../clone"):
        subprocess.run(
            [*git, *arguments.split()], cwd=tmp_path / "origin", check=True, capture_output=True
        )
    assert b"\r\n" in (tmp_path / "clone/prereg.yaml").read_bytes()
    assert prereg.verdict(tmp_path / "clone") == prereg.verdict(study)
    assert b"\r\n" in (tmp_path / "clone/conflicts.jsonl").read_bytes()
    assert prereg.lock(tmp_path / "clone").lock == prereg.status(study).lock


def test_an_archive_is_reproducible_and_is_read_directly(study, tmp_path):
    moved = shutil.copytree(study / "record", tmp_path / "record", copy_function=shutil.copyfile)
    first, second = (
        Path(prereg.pack(p, output=tmp_path / f"{p.name}.zip").archive) for p in (study, moved)
    )
    assert first.read_bytes() == second.read_bytes()
    assert prereg.verdict(first) == prereg.verdict(study)


def test_sha256sum_checks_a_manifest(study):
    (manifest,) = study.glob("record/attempts/*/manifest.sha256")
    process = subprocess.run(
        ["sha256sum", "--check", manifest], cwd=study / "record", capture_output=True
    )
    assert (process.returncode, process.stdout.count(b"OK") > 8) == (0, True)


def test_a_record_contains_no_path_or_user_name(study, tiny_model):
    for name, content in studies.read_snapshot(study / "record").items():
        for secret in (str(study), str(tiny_model.parent), f'"{getpass.getuser()}"'):
            assert secret.encode() not in content, name
