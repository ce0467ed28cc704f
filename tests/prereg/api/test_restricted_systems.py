"""The commands on a file system without flock, and where numba cannot write its cache."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

import prereg
from tests.support import studies

WITHOUT_FLOCK = """
import errno, fcntl, os, signal, sys

def reject_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = reject_flock
if sys.argv.pop(1) == "kill":
    os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
from prereg.cli.main import main
main()
"""

# The superuser can write to any directory, so permission bits cannot simulate this.
WITHOUT_CACHE_DIRECTORY = """
import errno
from numba.core import caching

def reject_directory(self):
    raise OSError(errno.EROFS, "Read-only file system")

caching._CacheLocator.ensure_cache_path = reject_directory
from prereg.cli.main import main
main()
"""


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.skipif(os.name != "posix", reason="flock is a POSIX function")
def test_a_killed_writer_without_flock_does_not_block_the_record(tmp_path):
    studies.write_compare_study(tmp_path)
    assert run_script(WITHOUT_FLOCK, "kill", "lock", tmp_path).returncode == -signal.SIGKILL
    # filelock recovers the lock of a dead process, but cannot see the processes of another host.
    markers = [tmp_path / "record" / name for name in (".writer", ".turn")]
    for marker in markers:
        marker.write_text(marker.read_text().replace(socket.gethostname(), "another-host"))
    process = run_script(WITHOUT_FLOCK, "run", "lock", tmp_path)
    assert (process.returncode, f"delete {markers[0]}" in process.stderr) == (1, True)
    markers[0].unlink()
    assert run_script(WITHOUT_FLOCK, "run", "lock", tmp_path).returncode == 0
    assert prereg.status(tmp_path).lock is not None


def test_verdict_works_without_a_writable_cache_directory(tmp_path):
    studies.write_compare_study(tmp_path)
    prereg.lock(tmp_path)
    results = studies.write_csv(tmp_path / "results.csv", studies.generate_compare_rows(1))
    prereg.import_results(tmp_path, results)
    process = run_script(WITHOUT_CACHE_DIRECTORY, "verdict", tmp_path, "--json")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["cells"][0]["p"] == prereg.verdict(tmp_path).cells[0].p
