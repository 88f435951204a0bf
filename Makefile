PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
NATIVE := $(shell find csrc tests/native examples -name '*.cpp' -o -name '*.h' -o -name '*.cu')
IN_VENV := PATH="$(BIN):$$PATH"
# Setup compiles no bytecode. Were none kept either, each process would spend seconds compiling torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup build demo test lint bench gpu-check

setup: .venv/ready

.venv/ready: pyproject.toml setup.py CMakeLists.txt $(filter csrc/%,$(NATIVE))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -e '.[dev]'
	touch $@

# After `make setup`: recompile only what has changed.
build:
	$(IN_VENV) cmake -S. -Bbuild/dev -GNinja -DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR=$$($(BIN)/pybind11-config --cmakedir)
	$(IN_VENV) cmake --build build/dev
	$(IN_VENV) cmake --install build/dev --prefix hrnfast
	touch .venv/ready

demo: setup
	$(BIN)/hrnfast demo

test: setup
	$(IN_VENV) OMP_NUM_THREADS=1 pytest -q -n auto --maxprocesses 8 --dist worksteal -p no:benchmark --durations 10

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: setup
	$(IN_VENV) pytest bench --compiled --benchmark-quiet

# Offline, with the packages that $(PYTHON) already has.
gpu-check:
	PYTHON=$(PYTHON) bash bench/gpu_check.sh
