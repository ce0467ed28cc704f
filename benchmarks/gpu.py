"""Check and time the harness on a GPU.

    python -m benchmarks.gpu OUTPUT_DIRECTORY [--steps STEP ...] [--templates NAME ...]

Each step runs in a process of its own and writes a log to OUTPUT_DIRECTORY, so one failure does
not stop the rest. The `templates` step also packs each record there. Replay those archives on a
CPU afterwards, with `verify-ledger ARCHIVE --replay 200`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import prereg
from prereg.plan.document import PLAN, read_document

TEMPLATES = (
    *("demo", "benchmark", "screen", "steering", "choice"),
    *("exposure", "long-form", "transfer", "leakage"),
)
DTYPES = ("float32", "bfloat16")
REPLAYED_ROWS = 200
COMMANDS = {
    "tests": ("pytest", "-q", "-n", "4", "tests/harness", "tests/replay"),
    "replay-error": ("benchmarks.replay_error",),
    "speed": ("benchmarks", "steering", "generation", "scoring", "replay"),
}


def write_study(study: Path, template: str, dtype: str) -> None:
    """Write `template` to `study`, with every run's main model in `dtype`."""
    prereg.init(study, template=template)
    plan = read_document(study).values
    for run in plan["runs"].values():
        if "model" in run:
            run["model"]["dtype"] = dtype
    (study / PLAN).write_text(json.dumps(plan))


def run_logged(log_path: Path, *commands: tuple[object, ...]) -> bool:
    """Run each of `commands` as `python -m ...` until one fails. Return whether all succeeded."""
    with log_path.open("w") as log:
        succeeded = all(
            subprocess.call([sys.executable, "-m", *map(str, command)], stdout=log, stderr=log) == 0
            for command in commands
        )
    print(f"{log_path.stem}: {'passed' if succeeded else 'FAILED'}", flush=True)
    return succeeded


def run_template(output_directory: Path, template: str, dtype: str) -> bool:
    """Lock, run, pack and replay `template` in `dtype`. Return whether every command succeeded."""
    name = f"{template}-{dtype}"
    with tempfile.TemporaryDirectory() as study:
        write_study(Path(study), template, dtype)
        return run_logged(
            output_directory / f"{name}.log",
            ("prereg", "lock", study),
            ("prereg", "run", study),
            ("prereg", "pack", study, "--output", output_directory / f"{name}.zip"),
            ("prereg", "report", study, "--replay", REPLAYED_ROWS),
        )


def main() -> None:
    steps = ("templates", *COMMANDS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--templates", nargs="+", choices=TEMPLATES, default=TEMPLATES)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device.")
    output_directory = arguments.output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    outcomes = [
        run_logged(output_directory / f"{step}.log", COMMANDS[step])
        for step in arguments.steps
        if step in COMMANDS
    ]
    if "templates" in arguments.steps:
        outcomes += [
            run_template(output_directory, template, dtype)
            for template in arguments.templates
            for dtype in DTYPES
        ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
