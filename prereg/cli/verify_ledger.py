"""`verify-ledger`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import prereg
from prereg.api.progress import print_stderr
from prereg.cli.main import (
    HELP_OPTIONS,
    HERE,
    AllowedSigners,
    Json,
    Record,
    Replay,
    Trust,
    TrustRoot,
    Version,
    parse_replay_count,
)
from prereg.cli.output import print_result, run_app
from prereg.cli.render import render_audit
from prereg.cli.startup import configure_gc
from prereg.reports.formatting import escape_control_characters

app = typer.Typer(
    context_settings=HELP_OPTIONS, pretty_exceptions_enable=False, rich_markup_mode=None
)


def main() -> None:
    run_app(app)


@app.command()
def verify_ledger(
    path: Record = HERE,
    replay: Replay = None,
    expect: Annotated[
        str | None, Option(metavar="DIGEST", help="The published digest of the record or a lock.")
    ] = None,
    model: Annotated[
        list[Path] | None, Option(help="A directory that contains one of the models or adapters.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(help="A relative logit error tighter than the built-in cap.")
    ] = None,
    trust_root: TrustRoot = None,
    allowed_signers: AllowedSigners = None,
    trust_task_code: Trust = False,
    json: Json = False,
    version: Version = False,
) -> None:
    """Audit a record: intact, complete, consistent, replayed, anchored and signed."""
    configure_gc()
    audit = prereg.verify_ledger(
        path,
        replay=parse_replay_count(replay),
        expect=expect,
        models=model or (),
        tolerance=tolerance,
        trust_root=trust_root,
        allowed_signers=allowed_signers,
        trust_task_code=trust_task_code,
    )
    print_result(audit, render_audit, json)
    for level, note in audit.notes.items():
        if audit.levels[level] == "failed" or level in audit.asked:
            print_stderr(f"error: {escape_control_characters(note)}")
    raise typer.Exit(audit.exit_status)
