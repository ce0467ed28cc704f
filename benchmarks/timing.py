"""What every benchmark shares: how a job is timed, and how a ratio is reported."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

_PROGRAMS = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@dataclass(frozen=True)
class Comparison:
    """Seconds for the same job, from one run. A job that no other tool does has no peer."""

    job: str
    seconds: float
    peer: str | None = None
    peer_seconds: float | None = None
    target: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return self.peer_seconds / self.seconds if self.peer_seconds else None

    def __str__(self) -> str:
        ratio = f"{self.ratio:.1f}x" if self.ratio else ""
        if self.ratio and self.target and self.ratio < self.target:
            ratio = f"**{ratio}**"
        peer = f"{self.peer}, {self.peer_seconds:.3g} s" if self.peer_seconds else ""
        target = f"{self.target:g}x" if self.target else ""
        return f"| {self.job} | {self.seconds:.3g} s | {peer} | {ratio} | {target} | {self.note} |"


def time_job(job: Callable[[], object], repeats: int = 1) -> tuple[float, object]:
    """The least time of `repeats` calls, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = job()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def time_command(*words: object) -> tuple[float, str, float]:
    """The seconds, output and peak gigabytes of a program beside this Python, in a new process."""
    start, program = time.perf_counter(), shutil.which(str(words[0]), path=_PROGRAMS)
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [str(program), *map(str, words[1:])], stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        for file in (output, errors):
            file.seek(0)
        if status:
            raise SystemExit(f"{words} failed:\n{errors.read()}")
        return seconds, output.read(), usage.ru_maxrss * 1024 / 1e9


def find_fastest_size(job: Callable[[int], object], sizes: Iterable[int]) -> int:
    """The batch size at which a peer does a sample of its job soonest."""
    first, *_ = sizes = list(sizes)
    job(first)
    return min(sizes, key=lambda size: time_job(partial(job, size))[0])


def print_table(comparisons: Iterable[Comparison]) -> None:
    """Markdown, with a missed target in bold."""
    print("| job | time | peer | ratio | target | note |\n" + "| --- " * 6 + "|")
    for comparison in comparisons:
        print(comparison, flush=True)
