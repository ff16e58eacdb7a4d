# Every target sets up what it needs in $(VENV), and does nothing again that is already done.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
NATIVE := $(wildcard plugins/cpu/csrc/*) plugins/cpu/CMakeLists.txt
export PATH := $(PATH):$(BIN)

.PHONY: serve install test test-full lint wheels clean

serve: $(VENV)/.core
	$(BIN)/core serve $(MODEL) $(ARGS)

install: $(VENV)/.core $(VENV)/.test

test: lint
	$(BIN)/pytest -n 2

test-full: lint
	$(BIN)/pytest -n 2 -m ""

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

wheels: $(VENV)/.run
	for project in . $(PLUGINS); do \
		$(BIN)/python -m build --wheel --no-isolation --outdir dist $$project || exit; \
	done

clean:
	rm -rf build dist $(VENV)

$(VENV)/.run: requirements/run.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Core needs Python 3.11 or newer. Name one with PYTHON=.")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing the pinned dependencies, which takes a few minutes the first time."
	$(PIP) -r $<
	touch $@

$(VENV)/.test: requirements/test.txt $(VENV)/.run
	$(PIP) -r $< -c requirements/run.txt
	touch $@

# By path and with --no-deps, so that pip never looks one of our names up.
$(VENV)/.core: $(VENV)/.run pyproject.toml $(PLUGINS:%=%/pyproject.toml) $(NATIVE)
	@command -v $(firstword $(CXX)) >/dev/null || { echo "Core needs a C++20 compiler. Install g++ or clang, or name one with CXX=."; exit 1; }
	SKBUILD_BUILD_DIR=$(abspath $(VENV))/build $(PIP) --no-deps --no-build-isolation -e . $(PLUGINS:%=-e %)
	touch $@
