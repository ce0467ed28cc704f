"""The options that every command line has, and the state of the process that runs a task."""

import os

import pytest

import prereg
from tests.support import studies

PROGRAMS = ("prereg", "verify-ledger")
TASK = """
import pandas as pd
import pyarrow as pa
import prereg

# With pandas hidden from pyarrow, a NaN in a Series would not become null.
assert pa.array(pd.Series([float("nan")])).null_count == 1


class Constant(prereg.Task):
    def stages(self):
        return [prereg.Stage(name="rows", measures=("one",), measure=lambda *_: {"one": 1})]
"""


@pytest.mark.parametrize("program", PROGRAMS)
def test_version_and_short_help(program):
    assert (
        studies.run_command(program, "--version").stdout == f"prereg-audit {prereg.__version__}\n"
    )
    assert "--version" in studies.run_command(program, "-h").stdout


def test_a_subcommand_has_short_help():
    assert "--require" in studies.run_command("prereg", "verdict", "-h").stdout


def test_the_shell_completes_a_command():
    request = {"_PREREG_COMPLETE": "complete_bash", "COMP_WORDS": "prereg ver", "COMP_CWORD": "1"}
    assert studies.run_command("prereg", env=os.environ | request).stdout.split() == ["verdict"]


def test_task_code_sees_the_libraries_as_it_does_in_python(tmp_path):
    studies.write_compare_study(tmp_path)
    (tmp_path / "task.py").write_text(TASK)
    run = {
        "task": "task.py",
        "model": {"name": "./model"},
        "items": {"path": "items.csv", "id": "item"},
    }
    studies.write_single_run_plan(tmp_path, run, "one")
    process = studies.run_command("prereg", "check", tmp_path)
    assert process.returncode == 0, process.stderr
