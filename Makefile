PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: build
build:
	mkdir -p build
	flock build/lock sh -c 'cmake -S. -Bbuild/dev -GNinja -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -Dpybind11_DIR=$$(pybind11-config --cmakedir) >/dev/null && cmake --build build/dev -j2 && cmake --install build/dev --prefix hrnfast'
