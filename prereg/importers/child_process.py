"""Run a program without a shell, with its output on standard error as it is written."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import fcntl

from harness.errors import InputError

STANDARD_ERROR_DESCRIPTOR = 2
INTERRUPT_TIMEOUT_SECONDS = 10
LOCK_FILE = ".running"


def find_program(name: str, working_directory: Path) -> str:
    """Return the path of the program `name`.

    A name with a directory starts at `working_directory`. Any other is looked up on the PATH, and
    then beside this interpreter, for a virtual environment that is not activated.

    Raises:
        InputError: There is no such executable file.
    """
    search_path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    has_directory = Path(name).name != name
    program = shutil.which(working_directory / name if has_directory else name, path=search_path)
    if program is None:
        raise InputError(
            f'The command starts with "{name}", which is not an executable file on the PATH or in '
            "the study directory. Install it, or activate its virtual environment."
        )
    return str(Path(program).absolute())


def run_child(arguments: Sequence[str], working_directory: Path, lock_directory: Path) -> int:
    """Run `arguments` in `working_directory`, and return the exit status.

    The child holds a file lock in `lock_directory` for as long as it lives, which
    `wait_for_child` relies on. Its standard output goes to standard error, which keeps the output
    of `--json` parseable.
    """
    sys.stderr.flush()
    with _acquire_lock(lock_directory) as descriptors:
        child = subprocess.Popen(
            arguments,
            cwd=working_directory,
            stdin=subprocess.DEVNULL,
            stdout=STANDARD_ERROR_DESCRIPTOR,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )
        try:
            return child.wait()
        except BaseException:
            _stop_child(child)
            raise


def wait_for_child(lock_directory: Path, on_wait: Callable[[], None]) -> None:
    """Block until a child that outlived its parent exits. Call `on_wait` first if there is one."""
    with _acquire_lock(lock_directory, on_wait):
        pass


def _stop_child(child: subprocess.Popen[bytes]) -> None:
    """Let `child` save its results after the terminal's Ctrl-C, and then end it."""
    try:
        for send_signal in (child.terminate, child.kill):
            with suppress(subprocess.TimeoutExpired):
                child.wait(INTERRUPT_TIMEOUT_SECONDS)
            send_signal()
    finally:
        child.kill()
        child.wait()


@contextmanager
def _acquire_lock(
    directory: Path, on_wait: Callable[[], None] = lambda: None
) -> Iterator[tuple[int, ...]]:
    """Yield the file descriptors that hold the lock: none on a file system without `flock`."""
    with (directory / LOCK_FILE).open("w") as file:
        if os.name != "posix":
            yield ()
            return
        with suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(file, fcntl.LOCK_EX)
        yield (file.fileno(),)
