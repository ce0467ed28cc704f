"""`demo`: lock, run, audit and report a study on a real small model."""

from dataclasses import dataclass
from pathlib import Path

from prereg.analysis.verdict import Verdict
from prereg.api.init import read_template_files, write_new_files
from prereg.api.lock import lock
from prereg.api.progress import print_stderr
from prereg.api.report import Report, report
from prereg.api.run import run
from prereg.api.verdict import verdict
from prereg.plan.document import PLAN
from prereg.plan.weights import require_harness
from prereg.study.history import StrPath

REPLAYED_ROW_COUNT = 40


@dataclass(frozen=True)
class Demo:
    """The `verdict` of the demonstration study, and its `report`."""

    verdict: Verdict
    report: Report


def demo(study: StrPath = "demo") -> Demo:
    """Write a steering study into `study`, then lock, run, audit and report it.

    A second call resumes the first.

    Raises:
        InputError: The harness is not installed, or `study` holds another plan.
    """
    require_harness()
    contents, plan_path = read_template_files("demo"), Path(study, PLAN)
    if not (plan_path.is_file() and plan_path.read_bytes() == contents[PLAN]):
        write_new_files(Path(study), contents)
    print_stderr(f"Locked {plan_path} as {lock(study).lock}")
    run(study)
    return Demo(verdict(study), report(study, replay=REPLAYED_ROW_COUNT))
