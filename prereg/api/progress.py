"""Progress and messages. Both go to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich import progress
lazy from rich.console import Console


def print_stderr(message: str) -> None:
    """Print `message` on standard error."""
    print(message, file=sys.stderr)


@contextmanager
def show_progress_bars(shown: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yield `update_bar(name, done, total)`, which keeps one bar for each name if `shown`."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bars = progress.Progress(
        *columns,
        console=Console(stderr=True, quiet=not shown),
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task_ids: dict[str, progress.TaskID] = {}

    def update_bar(name: str, done: int, total: int) -> None:
        if name not in task_ids:
            bars.start()
            task_ids[name] = bars.add_task(name, total=total, completed=done)
        bars.update(task_ids[name], completed=done)

    try:
        yield update_bar
    finally:
        if task_ids:
            bars.stop()
