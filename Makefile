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
# What pip is given to install torch. For the CPU, that is the pin in requirements/run.txt.
TORCH ?= $(if $(filter cpu,$(PLATFORM)),-c requirements/run.txt torch,-r requirements/$(PLATFORM).txt)
# Where `make bundle` writes, and where `make test-gpu` looks before it turns to an index.
BUNDLE ?= dist/bundle
# Not taken from the environment, where Python's container images set it to their own.
PYTHON_VERSION =
ARCH =
BUNDLER ?= .venv-bundler
# The processes that share the GPU in `make test-gpu`.
JOBS ?= 8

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
GPU_TESTS := tests/plugins/triton_kernels/test_on_gpu.py
CORE := $(ENV)/.core-$(PLATFORM)
export PATH := $(PATH):$(BIN)

.PHONY: serve install test test-full test-gpu pytest lint docs snapshot wheels bundle clean

serve: $(CORE)
	CORE_PLATFORM=$(PLATFORM) $(BIN)/core serve $(MODEL) $(ARGS)

install: $(CORE) $(ENV)/.test

# Three workers keep two cores full, since tests often wait for their servers. The spare threads of
# torch and NumPy would only spin against them.
test test-full: export OMP_NUM_THREADS = 1

test-full: PYTEST_ARGS = -m "not gpu" --trials

# Lint runs beside the tests, and a failure of either does not stop the other.
test test-full: install
	@$(MAKE) --no-print-directory --keep-going -j2 lint pytest PYTEST_ARGS='$(PYTEST_ARGS)'

pytest: install
	$(BIN)/pytest -n 3 $(PYTEST_ARGS)

# A bundle supplies the dependencies and entry points, and PYTHONPATH supplies this tree's code.
ifneq ($(wildcard $(BUNDLE)/install.sh),)
test-gpu: BIN := $(abspath $(OVERLAY))-bundle/bin
test-gpu: export PYTHONPATH := $(subst $() ,:,$(abspath . api $(wildcard plugins/*)))
test-gpu: $(OVERLAY)-bundle/.installed
else
test-gpu: install
endif
test-gpu: export CORE_PLATFORM = $(PLATFORM)
test-gpu: export TRITON_INTERPRET = 0
test-gpu:
	@mkdir -p dist; status=0; \
	$(BIN)/core selftest --json dist/selftest.json $(ARGS) || status=1; \
	if $(BIN)/python -c 'import pytest, xdist, hypothesis' 2>/dev/null; then \
		$(BIN)/python -m pytest -m gpu -n $(JOBS) --dist load $(GPU_TESTS) || status=1; \
	else \
		echo "Skipped $(GPU_TESTS), which needs pytest, pytest-xdist and hypothesis."; \
	fi; \
	exit $$status

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python -m tests.support.api
	$(BIN)/python -m tests.test_docs

# Records the public API of a release, which later commits are checked against.
snapshot: install
	$(BIN)/python -m tests.support.snapshot

wheels: $(ENV)/.run
	for project in . $(ALL); do \
		$(BIN)/python -m build --wheel --no-isolation --outdir dist $$project || exit; \
	done

bundle: $(BUNDLER)/.tools
	@$(BUNDLER)/bin/python requirements/bundle.py $(PLATFORM) "$(BUNDLE)" \
		--python-version="$(PYTHON_VERSION)" --arch="$(ARCH)" --have="$(HAVE)"

clean:
	rm -rf build dist $(ENV) $(BUNDLER) $(OVERLAY)-bundle

# Bundling needs no torch, so it has a small environment of its own.
$(BUNDLER)/.tools: requirements/run.txt
	$(PYTHON) -m venv $(BUNDLER)
	$(BUNDLER)/bin/python -m pip install --quiet --disable-pip-version-check -c $< hatchling packaging
	touch $@

$(OVERLAY)-bundle/.installed: $(BUNDLE)/SHA256SUMS
	PYTHONPATH= PYTHON=$(PYTHON) sh $(BUNDLE)/install.sh $(@D)
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Core needs Python 3.11 or newer. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(ENV)

# torch goes in first. From then on kept.txt pins it, and pins.txt has every other pin of run.txt.
$(ENV)/.run: requirements/run.txt requirements/overlay.py | $(BIN)/python
ifdef SYSTEM
	$(PYTHON) requirements/overlay.py $(ENV)
else
	@echo "Installing the pinned dependencies, which takes a few minutes the first time."
	$(PIP) $(TORCH)
	$(BIN)/python requirements/overlay.py $(ENV) $(if $(NATIVE),torch)
	grep -v '^torch==' $< > $(ENV)/pins.txt
	$(PIP) -r $(ENV)/pins.txt -c $(ENV)/kept.txt
endif
	$(if $(filter rocm,$(PLATFORM)),sh requirements/aiter.sh $(ENV))
	touch $@

# The tests import little of these packages, so their bytecode is written on first use.
unexport PYTHONDONTWRITEBYTECODE
$(ENV)/.test: requirements/test.txt requirements/emulate.txt $(ENV)/.run
	$(PIP) --no-compile -r $< -c $(ENV)/kept.txt $(if $(SYSTEM),,-c $(ENV)/pins.txt)
	$(if $(NATIVE),$(PIP) --no-compile -r requirements/emulate.txt -c $(ENV)/kept.txt)
	touch $@

# By path, so that pip never looks up one of our names.
$(CORE): $(ENV)/.run pyproject.toml $(PLUGINS:%=%/pyproject.toml) $(NATIVE)
	@$(if $(NATIVE),command -v $(firstword $(CXX)) >/dev/null || { echo "Core needs a C++20 compiler. Install g++ or clang; or name one with CXX=."; exit 1; })
	SKBUILD_BUILD_DIR=$(abspath $(ENV))/build $(PIP) $(if $(SYSTEM),-c $(ENV)/kept.txt,--no-deps --no-build-isolation) -e . $(PLUGINS:%=-e %)
	$(BIN)/python -m compileall -q core api plugins
	touch $@
