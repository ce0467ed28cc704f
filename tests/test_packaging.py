"""The package as users install it: installed outside the checkout, in a new environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import studies

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_to_a_report(tmp_path, tiny_model, source):
    def run_program(program, *arguments):
        subprocess.run([tmp_path / "env/bin" / program, *arguments], cwd=tmp_path, check=True)

    def install(extra):
        run_program(
            "pip", "install", "-q", "-c", ROOT / "constraints.txt", f"prereg-audit{extra} @ {url}"
        )

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_program("pip", "wheel", "-q", "--no-deps", url)
        url = next(tmp_path.glob("*.whl")).as_uri()
    install("")
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
    for line in ("init study", "lock study", "import study study/results.csv", "report study"):
        run_program("prereg", *line.split())
    run_program("prereg", "init", "drafted", "--from", "study/results.csv")
    assert "b_wins" in (tmp_path / "study/report/index.html").read_text()
    if source == "wheel":  # pip builds the same wheel from git, so one source is enough for torch.
        install("[harness]")
        studies.write_steering_study(tmp_path / "steering", tiny_model)
        for line in ("lock steering", "run steering", "report steering --replay 5"):
            run_program("prereg", *line.split())
    shutil.rmtree(tmp_path / "env")
