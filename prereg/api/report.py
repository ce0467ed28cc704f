"""`report`: one page, the tables for a paper, and the plan as prose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from prereg.analysis.status import build_status
from prereg.analysis.verdict import VerdictBuilder
from prereg.api.pack import get_report_directory
from prereg.api.verify_ledger import verify_ledger
from prereg.audit.levels import Audit
from prereg.reports import exports
from prereg.reports.html_page import render_page
from prereg.reports.latex_numbers import render_numbers
from prereg.reports.plan_text import describe_plan
from prereg.study.history import History, StrPath


@dataclass(frozen=True)
class Report:
    """The path of the HTML `page`, the paths of all written `files`, and the `audit`."""

    page: str
    files: list[str]
    audit: Audit


def report(
    path: StrPath = ".",
    *,
    replay: int | Literal["all"] | None = None,
    trust_root: StrPath | None = None,
    allowed_signers: StrPath | None = None,
    trust_task_code: bool = False,
) -> Report:
    """Audit the record at `path` as `verify_ledger` does, and write `report/` beside it."""
    history = History.from_path(Path(path))
    builder = VerdictBuilder(history)
    verdict = builder.build_verdict()
    audit = verify_ledger(
        path,
        replay=replay,
        trust_root=trust_root,
        allowed_signers=allowed_signers,
        trust_task_code=trust_task_code,
    )
    plan = describe_plan(history.current)
    contents = {
        "index.html": render_page(builder, verdict, build_status(history), audit, plan),
        "plan.md": exports.render_plan_markdown(plan),
        "numbers.tex": render_numbers(verdict),
        **exports.export_tables(verdict),
    }
    directory = get_report_directory(Path(path))
    directory.mkdir(exist_ok=True)
    for name, content in contents.items():
        # A directory that came from someone else may have a symbolic link at this path.
        (directory / name).unlink(missing_ok=True)
        (directory / name).write_text(content, encoding="utf-8", newline="")
    return Report(
        str(directory / "index.html"), [str(directory / name) for name in contents], audit
    )
