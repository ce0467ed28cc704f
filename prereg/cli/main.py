"""`prereg`. Each command calls the function of its name, and shows the result."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import prereg
from harness.errors import InputError
from prereg.api.progress import print_stderr
from prereg.cli.output import NOT_CONFIRMED, print_result, run_app
from prereg.cli.render import (
    render_check,
    render_lock,
    render_pilot,
    render_report,
    render_run,
    render_status,
    render_verdict,
)
from prereg.cli.startup import configure_gc
lazy from prereg.cli.render import render_power
lazy from prereg.plan.schema import build_full_schema

Study = Annotated[Path, Argument(help="The study's directory.")]
Record = Annotated[Path, Argument(help="A study's directory, its record, or a packed archive.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
RunName = Annotated[str | None, Option("--run", metavar="NAME", help="Which run of the plan.")]
Sign = Annotated[Path | None, Option(metavar="KEY_FILE", help="Sign the digest with this SSH key.")]
TrustRoot = Annotated[
    Path | None, Option(help="Verify timestamps against the authorities in this PEM file.")
]
AllowedSigners = Annotated[
    Path | None, Option(help="Verify signatures against this OpenSSH allowed-signers file.")
]
Timestamp = Annotated[
    str | None, Option(metavar="URL", help="Have this RFC 3161 authority stamp the digest.")
]
Replace = Annotated[
    str | None,
    Option(metavar="REASON", help="Start another attempt. Its gates are exploratory."),
]
Results = Annotated[
    list[str] | None,
    Argument(help="Files or directories. A word such as model=a sets a factor for those after it."),
]
Encoding = Annotated[str, Option(help="The encoding of text files.")]
Delimiter = Annotated[str | None, Option(help='What separates columns, such as ";" or "tab".')]
Decimal = Annotated[str, Option(help='The decimal mark: "." or ",".')]
RowsAt = Annotated[
    str | None,
    Option(metavar="PATH", help="The dotted path of the rows in a JSON file, or a sheet's name."),
]
Replay = Annotated[
    str | None, Option(metavar="N|all", help="Run this many instances through the model again.")
]
Trust = Annotated[bool, Option("--trust-task-code", help="Let the record's own task file run.")]

HERE = Path()
HELP_OPTIONS = {"help_option_names": ["-h", "--help"]}


def print_version(requested: bool) -> None:
    """Print the package version and exit, if `requested`."""
    if requested:
        print(f"prereg-audit {prereg.__version__}")
        raise typer.Exit


Version = Annotated[
    bool, Option("--version", callback=print_version, is_eager=True, help="Print the version.")
]

app = typer.Typer(
    help="Lock a plan, run it on a language model, and get verdicts that a reviewer can audit.",
    context_settings=HELP_OPTIONS,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    run_app(app)


@app.callback()
def _prepare_process(version: Version = False) -> None:
    configure_gc()


def parse_replay_count(word: str | None) -> int | Literal["all"] | None:
    if word is not None and word != "all" and not word.isdecimal():
        raise InputError(f'--replay takes a count or "all", and not "{word}".')
    return "all" if word == "all" else None if word is None else int(word)


@app.command()
def demo(study: Study = Path("demo"), json: Json = False) -> None:
    """Lock, run, judge and audit a steering study on a real small model."""
    result = prereg.demo(study)
    print_result(
        result, lambda r: [*render_verdict(r.verdict), "\nAudit", *render_report(r.report)], json
    )
    raise typer.Exit(result.report.audit.exit_status)


@app.command()
def init(
    study: Study = HERE,
    template: Annotated[
        str | None, Option(metavar="NAME", help="Which example to start from.")
    ] = None,
    from_file: Annotated[
        Path | None,
        Option("--from", metavar="PATH", help="Draft from a results file or a directory of logs."),
    ] = None,
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="NAME",
            help="Draft a command that evaluates this model. Give the baseline first.",
        ),
    ] = None,
    encoding: Encoding = "utf-8",
    delimiter: Delimiter = None,
    decimal: Decimal = ".",
    rows_at: RowsAt = None,
    json: Json = False,
) -> None:
    """Write a commented, runnable plan with its data."""
    result = prereg.init(
        study,
        template=template,
        from_file=from_file,
        models=models or (),
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        rows_at=rows_at,
    )
    print_result(result, lambda r: (f"Wrote {name}" for name in r.files), json)


@app.command()
def check(study: Study = HERE, json: Json = False) -> None:
    """Validate the plan, count its rows and cells, and refuse a design that cannot pass."""
    print_result(prereg.check(study), render_check, json)


@app.command()
def pilot(
    study: Study = HERE,
    results: Results = None,
    run: RunName = None,
    encoding: Encoding = "utf-8",
    delimiter: Delimiter = None,
    decimal: Decimal = ".",
    rows_at: RowsAt = None,
    json: Json = False,
) -> None:
    """Run, or import results for, the clusters that are set aside. It needs no lock."""
    result = prereg.pilot(
        study,
        *results or (),
        run=run,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        rows_at=rows_at,
    )
    print_result(result, render_pilot, json)


@app.command()
def power(
    study: Study = HERE,
    effect: Annotated[
        float | None, Option(metavar="X", help="The true effect, in the measure's units.")
    ] = None,
    spread: Annotated[
        float | None, Option(metavar="X", help="The standard deviation of one item's effect.")
    ] = None,
    icc: Annotated[
        float | None, Option(metavar="X", help="How alike the items of a cluster are, from 0 to 1.")
    ] = None,
    values: Annotated[
        Literal["normal", "binary"] | None,
        Option(help="The kind of values to simulate. By default, inferred from each test."),
    ] = None,
    simulations: Annotated[int, Option(metavar="N", help="How many studies to simulate.")] = 1000,
    json: Json = False,
) -> None:
    """Estimate each gate's power, and the smallest effect that it can detect."""
    result = prereg.power(
        study, effect=effect, spread=spread, icc=icc, values=values, simulations=simulations
    )
    print_result(result, render_power, json)


@app.command()
def lock(
    study: Study = HERE, timestamp: Timestamp = None, sign: Sign = None, json: Json = False
) -> None:
    """Freeze the plan, and print its digest."""
    print_result(prereg.lock(study, timestamp=timestamp, sign=sign), render_lock, json)


@app.command()
def run(
    study: Study = HERE, run: RunName = None, replace: Replace = None, json: Json = False
) -> None:
    """Start or resume every unfinished harness or command run."""
    print_result(prereg.run(study, run=run, replace=replace), render_run, json)


@app.command("import")
def import_results(
    study: Study,
    results: Results = None,
    run: RunName = None,
    replace: Replace = None,
    encoding: Encoding = "utf-8",
    delimiter: Delimiter = None,
    decimal: Decimal = ".",
    rows_at: RowsAt = None,
    json: Json = False,
) -> None:
    """Seal results that another tool produced."""
    result = prereg.import_results(
        study,
        *results or (),
        run=run,
        replace=replace,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        rows_at=rows_at,
    )
    print_result(result, render_run, json)


@app.command()
def amend(
    reason: Annotated[str, Option(metavar="TEXT", help="What changed, and why.")],
    study: Study = HERE,
    timestamp: Timestamp = None,
    sign: Sign = None,
    json: Json = False,
) -> None:
    """Freeze the changed plan as a new lock, chained to the last, and show the difference."""
    print_result(
        prereg.amend(study, reason=reason, timestamp=timestamp, sign=sign), render_lock, json
    )


@app.command()
def verdict(
    path: Record = HERE,
    require: Annotated[
        list[str] | None,
        Option(metavar="GATE[:LEVEL]", help="Exit 3 unless this gate has a confirmatory pass."),
    ] = None,
    json: Json = False,
) -> None:
    """Compute every test and gate from the record alone."""
    result = prereg.verdict(path)
    unmet = [gate for gate in require or () if not result.confirms(gate)]
    print_result(result, render_verdict, json)
    if unmet:
        print_stderr(f"No confirmatory pass for: {', '.join(unmet)}")
        raise typer.Exit(NOT_CONFIRMED)


@app.command()
def report(
    path: Record = HERE,
    replay: Replay = None,
    trust_root: TrustRoot = None,
    allowed_signers: AllowedSigners = None,
    trust_task_code: Trust = False,
    json: Json = False,
) -> None:
    """Audit the record, and write one HTML page, tables for a paper, and the plan as prose."""
    result = prereg.report(
        path,
        replay=parse_replay_count(replay),
        trust_root=trust_root,
        allowed_signers=allowed_signers,
        trust_task_code=trust_task_code,
    )
    print_result(result, render_report, json)
    raise typer.Exit(result.audit.exit_status)


@app.command()
def status(path: Record = HERE, json: Json = False) -> None:
    """Show the history in order, and the state of each attempt."""
    print_result(prereg.status(path), render_status, json)


@app.command()
def rows(
    path: Record = HERE,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new .csv or .parquet file.")
    ] = None,
    run: RunName = None,
    stage: Annotated[str | None, Option(metavar="NAME", help="Which stage of the run.")] = None,
    json: Json = False,
) -> None:
    """Write every row with its run, attempt, cluster and attributes, by default as CSV."""
    if json and output is None:
        raise InputError("--json needs --output, since the rows go to standard output without it.")
    result = prereg.export_rows(path, output or sys.stdout.buffer, run=run, stage=stage)
    if output:
        print_result(result, lambda r: [f"Wrote {r.rows:,} rows to {output}"], json)


@app.command()
def pack(
    path: Record = HERE,
    output: Annotated[Path | None, Option("--output", "-o", help="The archive to write.")] = None,
    timestamp: Timestamp = None,
    sign: Sign = None,
    json: Json = False,
) -> None:
    """Write one reproducible archive with the record and verdict.json."""
    result = prereg.pack(path, output=output, timestamp=timestamp, sign=sign)
    print_result(result, lambda r: [f"Wrote {r.archive}", f"record {r.record}"], json)


@app.command()
def schema(json: Json = True) -> None:
    """Print the plan's JSON Schema, for an editor."""
    print_result(build_full_schema(), list, as_json=json)
