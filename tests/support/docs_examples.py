"""Run a page's examples in order, in one directory, as a reader would.

    ```sh                      commands, which must exit 0; a trailing `# exits 3` expects that
    ```console                 the same after `$ `, each followed by what it prints
    ```python                  code, in one namespace for the page
    ```pycon                   the same after `>>> `, checked by doctest
    ```yaml title="a/b.yaml"   in any language: the block is written to that file
    ```sh skip                 not run, and nor is a block of any other language

In expected output, `...` stands for anything, and all runs of white space are alike.
"""

import contextlib
import doctest
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

DOCS = Path(__file__).parents[2] / "docs"
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE

_BLOCK = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_examples(page, directory, replace=None):
    """`page` lies under docs/. `replace` swaps texts first, such as a model's name for a tiny
    model's directory. Returns the names that the page's Python defined.
    """
    text = (DOCS / page).read_text(encoding="utf-8")
    for old, new in (replace or {}).items():
        text = text.replace(old, str(new))
    names, ran = {}, 0
    with contextlib.chdir(directory):
        for language, notes, body in _BLOCK.findall(text):
            if title := re.search(r'title="([^"]+)"', notes):
                Path(title[1]).parent.mkdir(parents=True, exist_ok=True)
                Path(title[1]).write_text(body, encoding="utf-8")
            elif language in _RUNNERS and "skip" not in notes.split():
                _RUNNERS[language](body, names)
                ran += 1
    assert ran, f"{page} has no example to run"
    return names


def run_command(line):
    """A command's exit status, output and messages. Our own commands run in this process."""
    from prereg.cli.main import main as run_prereg
    from prereg.cli.verify_ledger import main as run_verify_ledger

    words = shlex.split(line, comments=True)
    if words[0] == "cd" and len(words) == 2:
        os.chdir(words[1])
        return 0, "", ""
    main = {"prereg": run_prereg, "verify-ledger": run_verify_ledger}.get(words[0])
    if main is None or re.search(r"[|<>&*$]", line):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            line, shell=True, capture_output=True, text=True, env=os.environ | {"PATH": path}
        )
        return done.returncode, done.stdout, done.stderr
    out, err, status = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO(), 0
    with mock.patch.multiple(sys, argv=words, stdout=out, stderr=err):
        try:
            main()
        except SystemExit as ended:
            status = ended.code or 0
    out.seek(0)
    return status, out.read(), err.getvalue()


def _check_command(line, expected=""):
    status, out, err = run_command(line)
    expected_status = re.search(r"# exits (\d)", line)
    assert status == (int(expected_status[1]) if expected_status else 0), (
        f"{line} exited {status}:\n{out}{err}"
    )
    if expected.strip():
        matches = doctest.OutputChecker().check_output
        printed = (out, err + out, out + err)
        assert any(matches(expected, text, LOOSELY) for text in printed), f"{line}:\n{out}{err}"


def _run_shell(body, names):
    for line in body.replace("\\\n", " ").splitlines():
        if line.strip() and not line.startswith("#"):
            _check_command(line)


def _run_console(body, names):
    for step in re.split(r"^\$ ", body.replace("\\\n", " "), flags=re.MULTILINE)[1:]:
        _check_command(*step.split("\n", 1))


def _run_python(body, names):
    exec(compile(body, "<example>", "exec"), names)


def _run_pycon(body, names):
    test, failures = doctest.DocTestParser().get_doctest(body, names, "example", None, 0), []
    doctest.DocTestRunner(optionflags=LOOSELY).run(test, out=failures.append, clear_globs=False)
    assert not failures, "".join(failures)
    names.update(test.globs)


_RUNNERS = {
    "sh": _run_shell,
    "bash": _run_shell,
    "console": _run_console,
    "python": _run_python,
    "pycon": _run_pycon,
}
