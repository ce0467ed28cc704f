"""Print a command's result on standard output, or its error message with an exit status."""

import sys
from collections.abc import Callable, Iterable

import msgspec

from harness.errors import InputError
from harness.runner.process_group import ProcessGroup
from ledgers.errors import RecordError
from prereg.api.progress import print_stderr
from prereg.reports.formatting import escape_control_characters

REFUSED, BAD_INPUT, NOT_CONFIRMED = 1, 2, 3


def print_result[T](result: T, render: Callable[[T], Iterable[str]], as_json: bool) -> None:
    """Print `result` as JSON or as the lines of `render`. Only the leading rank prints."""
    if not ProcessGroup.from_environment().is_leader:
        return
    if as_json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    else:
        print(escape_control_characters("\n".join(render(result)).strip("\n")))
    sys.stdout.flush()


def run_app(app: Callable[[], object]) -> None:
    """Run `app`, and turn each expected error into one message and an exit status."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (RecordError, InputError) as error:
        print_stderr(f"error: {escape_control_characters(str(error))}")
        sys.exit(REFUSED if isinstance(error, RecordError) else BAD_INPUT)
    except MemoryError:
        print_stderr(
            "error: there is too little memory for this. Nothing that was finished is lost."
        )
        sys.exit(BAD_INPUT)
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        print_stderr(
            f"error: {location}{error.strerror or error}. Nothing that was finished is lost."
        )
        sys.exit(BAD_INPUT)
