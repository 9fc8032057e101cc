PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow lint benchmark

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

benchmark: $(READY)
	$(BIN)/python benchmarks/solve.py
	$(BIN)/python benchmarks/floor.py
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/simulate.py
	$(BIN)/python benchmarks/linear.py
	$(BIN)/python benchmarks/tables.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
