PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
# Without cached bytecode, each process of the tests compiles torch again, which takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all pytest lint format peers wheels

demo: .venv/installed
	$(BIN)/python -m conmt_fast.train --example --out runs/demo

test: lint pytest

test-all: TIER :=
test-all: test
	scripts/race_check.sh

TIER := -m 'not slow'
pytest: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal $(TIER)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The extension is compiled while the dependencies are installed.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
.venv/installed: pyproject.toml setup.py CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(PIP_INSTALL) --only-deps '.[dev]' & $(PIP_INSTALL) --no-deps --editable . && wait $$!
	touch $@

# The toolkits that benchmarks/ compares with. The wheels of systran-align end at Python 3.11, and
# those of Eole's tokenizer at 3.13. PEERS_PYTHON is a path, or a version that uv finds or downloads.
PEERS_PYTHON ?= 3.11
UV ?= $(BIN)/uv
PEERS_INSTALL = $(UV) pip install --quiet --python build/peers
peers: | $(UV)
	$(UV) venv --quiet --no-project --clear --python $(PEERS_PYTHON) build/peers
	$(PEERS_INSTALL) --requirement benchmarks/peers.txt
	$(PEERS_INSTALL) --no-deps eole==0.6.4 sockeye==3.1.34  # their own pins would replace torch

$(BIN)/uv: | .venv/installed

# For scripts/gpu.sh on a host with no network: x86-64 Linux, with Python 3.12.
WHEEL_PLATFORMS := manylinux2014 manylinux_2_17 manylinux_2_27 manylinux_2_28 manylinux_2_34
wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
		$(WHEEL_PLATFORMS:%=--platform %_x86_64) --dest .wheels --requirement scripts/wheels.txt
