# Each target makes the .venv that it needs, from nothing but Python 3.11 or later.

NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python; do \
	$$p -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
BUILT_FROM := pyproject.toml constraints.txt hatch_build.py $(shell find llm_users -name "*.c")
# More flags for pytest or the benchmark: make test ARGS="tests/config -x"
ARGS ?=
# Without bytecode, each of the many processes that the tests start would take seconds longer.
unexport PYTHONDONTWRITEBYTECODE
# Compiling what a run imports takes a fraction of the time that pip needs for everything.
COMPILE := $(BIN)/python -m compileall -q llm_users && \
	$(BIN)/python -c 'import llm_users.plugin.launch, llm_users.reports.html.pages, rich.table, tokenizers'
# The tests that a new release of Locust or gevent is most likely to break.
LOCUST_TESTS := tests/real/test_endings.py tests/real/test_browser.py \
	tests/plugin/test_form.py tests/plugin/test_dashboard.py tests/cli/test_run.py

.DEFAULT_GOAL := help
.PHONY: help demo test test-real test-newest test-bounds lint bench constraints

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1: \2/p' Makefile

demo: .venv/has-package ## a short run against the simulator, with a report
	$(BIN)/llm-users demo

test: .venv/has-test ## the tests that need no network
	$(BIN)/python -m pytest -n 4 --dist worksteal $(ARGS)

test-real: .venv/has-dev ## the tests against real servers and programs; downloads them the first time
	$(BIN)/python tests/real/servers/install.py
	$(BIN)/python -m pytest -m real $(or $(ARGS),tests/real)

test-newest: .venv/has-dev ## the tests of stops, signals and the web UI, on the newest dependencies
	PATH="$(CURDIR)/$(BIN):$$PATH" ENDS=$(BIN)/python:highest EXTRA=dev \
		sh .ci/bounds -m "real or not real" $(LOCUST_TESTS) $(ARGS)

test-bounds: .venv/has-dev ## the tests on the oldest and the newest dependencies, Python 3.11 to 3.13
	PATH="$(CURDIR)/$(BIN):$$PATH" sh .ci/bounds $(ARGS)

lint: .venv/has-dev ## style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(BIN)/python .ci/untyped_dicts.py llm_users

bench: .venv/has-package ## llm-users and other load testers, side by side
	$(BIN)/python benchmarks/peers.py $(ARGS)

constraints: .venv/has-dev ## bring constraints.txt in line with pyproject.toml; ARGS=--upgrade for newer versions
	$(BIN)/uv pip compile --quiet --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command "make constraints" --output-file constraints.txt $(ARGS) pyproject.toml

$(BIN)/pip:
	@$(or $(PYTHON),false) -c '$(NEW_ENOUGH)' || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/python" >&2; exit 2; }
	$(PYTHON) -m venv .venv

.venv/has-package: $(BUILT_FROM) | $(BIN)/pip
	@echo "Installing llm-users into .venv; this takes a minute, once."
	$(INSTALL) -e .
	@$(COMPILE)
	@touch $@

.venv/has-test .venv/has-dev: .venv/has-%: $(BUILT_FROM) | $(BIN)/pip
	$(INSTALL) -e ".[$*]"
	@$(COMPILE)
	@touch .venv/has-package .venv/has-test $@
