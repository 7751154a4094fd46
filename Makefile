# Each target sets up what it needs in .venv. PYTHON is the interpreter to make that from.
PYTHON ?= python3
BIN := .venv/bin

# "cuda12" or "cuda13" where there is an NVIDIA driver, and otherwise empty.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA[A-Z ]* Version: *12.*/cuda12/p; s/.*CUDA[A-Z ]* Version: *1[3-9].*/cuda13/p')

.PHONY: demo quick test lint package docs bench

demo: .venv/.base
	$(BIN)/pca-gpu demo

# The engine on the CPU, in about a minute.
quick: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not gpu" -k "not stand-in" \
		tests/solvers tests/passes tests/fitting tests/estimator

test: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.dev
	ci/lint

package: .venv/.dev
	ci/package

# The manual as a site in build/site. `.venv/bin/zensical serve` shows it, with its search.
docs: .venv/.dev
	$(BIN)/python docs/stage.py
	$(BIN)/zensical build --strict --clean

bench: .venv/.bench
	$(BIN)/pytest -q benchmarks --benchmark-quiet --results build/benchmarks.json
	$(BIN)/python -m benchmarks.chart build/benchmarks.json build/speed.png

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(CUDA),[$(CUDA)])"
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*,$(or $(CUDA),cuda-checks)]"
	touch $@
