# Every target sets up what it needs in a virtual environment, and does nothing twice.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
# cpu, rocm or cuda. Each has an environment of its own, so that no torch ever replaces another.
PLATFORM = cpu
ifeq ($(MAKECMDGOALS),test-gpu)
PLATFORM = $(if $(wildcard /dev/kfd),rocm,cuda)
endif
# `system` layers an environment over $(PYTHON)'s, whose torch, Triton and aiter stay as they are.
VENV ?= .venv$(if $(filter-out cpu,$(PLATFORM)),-$(PLATFORM))
OVERLAY ?= .venv-system
# What pip is given to install a GPU's torch.
TORCH ?= -r requirements/$(PLATFORM).txt

ifeq ($(filter cpu rocm cuda,$(PLATFORM)),)
$(error PLATFORM is cpu, rocm or cuda, not "$(PLATFORM)")
endif
SYSTEM := $(filter system,$(VENV))
ENV := $(if $(SYSTEM),$(OVERLAY),$(VENV))
BIN := $(abspath $(ENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
ALL := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
ifeq ($(PLATFORM),cpu)
PLUGINS := $(ALL)
NATIVE := $(wildcard plugins/cpu/csrc/*) plugins/cpu/CMakeLists.txt
else
PLUGINS := $(filter-out plugins/cpu plugins/rocm plugins/cuda,$(ALL)) plugins/$(PLATFORM)
endif
CORE := $(ENV)/.core-$(PLATFORM)
export PATH := $(PATH):$(BIN)

.PHONY: serve install test test-full test-gpu lint docs wheels clean

serve: $(CORE)
	CORE_PLATFORM=$(PLATFORM) $(BIN)/core serve $(MODEL) $(ARGS)

install: $(CORE) $(ENV)/.test

# Two workers fill two cores, and the spare threads of torch and NumPy would only spin against them.
test test-full: export OMP_NUM_THREADS = 1

test: lint
	$(BIN)/pytest -n 2

test-full: lint
	$(BIN)/pytest -n 2 -m "not gpu"

test-gpu: install
	$(BIN)/core doctor
	CORE_PLATFORM=$(PLATFORM) TRITON_INTERPRET=0 $(BIN)/pytest -m gpu tests/plugins/triton_kernels

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python -m tests.support.api
	$(BIN)/python -m tests.test_docs

wheels: $(ENV)/.run
	for project in . $(ALL); do \
		$(BIN)/python -m build --wheel --no-isolation --outdir dist $$project || exit; \
	done

clean:
	rm -rf build dist $(ENV)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Core needs Python 3.11 or newer. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(ENV)

$(ENV)/.run: requirements/run.txt | $(BIN)/python
ifdef SYSTEM
	$(PYTHON) requirements/overlay.py $(ENV)
else
	@echo "Installing the pinned dependencies, which takes a few minutes the first time."
	$(if $(NATIVE),,$(PIP) $(TORCH))
	$(PIP) -r $<
	$(BIN)/python requirements/overlay.py $(ENV)
endif
	touch $@

# kept.txt pins the torch, Triton and aiter that are there, so that nothing can replace them.
$(ENV)/.test: requirements/test.txt requirements/emulate.txt $(ENV)/.run
	$(PIP) -r $< -c $(ENV)/kept.txt $(if $(SYSTEM),,-c requirements/run.txt)
	$(if $(NATIVE),$(PIP) -r requirements/emulate.txt -c $(ENV)/kept.txt)
	touch $@

# By path, so that pip never looks one of our names up.
$(CORE): $(ENV)/.run pyproject.toml $(PLUGINS:%=%/pyproject.toml) $(NATIVE)
	@$(if $(NATIVE),command -v $(firstword $(CXX)) >/dev/null || { echo "Core needs a C++20 compiler. Install g++ or clang; or name one with CXX=."; exit 1; })
	SKBUILD_BUILD_DIR=$(abspath $(ENV))/build $(PIP) $(if $(SYSTEM),-c $(ENV)/kept.txt,--no-deps --no-build-isolation) -e . $(PLUGINS:%=-e %)
	$(BIN)/python -m compileall -q core api plugins
	touch $@
