PYTHON ?= python3.15
BIN := .venv/bin
PRINT_SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
WITH_INSPECT := PATH="$(CURDIR)/.venv-inspect/entry-point:$$PATH"

.PHONY: demo test test-slow test-external-tools test-package lint

demo: .venv/installed
	$(BIN)/prereg demo demo

test: .venv/installed
	$(BIN)/pytest -q -n 2

test-slow: .venv-inspect/installed
	$(WITH_INSPECT) $(BIN)/pytest -q -m slow

test-external-tools: .venv-inspect/installed
	$(WITH_INSPECT) $(BIN)/pytest -q -n 2 -m external_tools tests/prereg/api/test_external_tools.py

test-package: .venv/installed
	$(BIN)/pytest -q -m slow tests/test_packaging.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[harness,dev]'
	touch $@

# Inspect needs an older fsspec than constraints.txt pins, so it has its own environment. The .pth
# file shares torch and transformers from .venv. Only the `inspect` program goes on the PATH.
.venv-inspect/installed: .venv/installed constraints-inspect.txt
	$(PYTHON) -m venv --clear .venv-inspect
	$(BIN)/python $(PRINT_SITE_PACKAGES) > "$$(.venv-inspect/bin/python $(PRINT_SITE_PACKAGES))/shared.pth"
	.venv-inspect/bin/pip install --quiet -c constraints-inspect.txt inspect-ai
	mkdir .venv-inspect/entry-point
	ln -s ../bin/inspect .venv-inspect/entry-point/
	touch $@
