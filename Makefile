PYTHON ?= python3
BIN := .venv/bin
# The tests that start no Ray or MLflow, and compile no kernel.
QUICK := tests/games tests/data tests/tables tests/vertical --ignore tests/vertical/study tests/test_metrics.py \
	$(addprefix tests/sweep/test_,config.py grid.py) \
	$(addprefix tests/sweep/analysis/test_,contributions.py intervals.py stability.py)

.PHONY: install demo test quick lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/fedsweep run configs/quickstart.yaml --out sweeps/quickstart

test: install
	$(BIN)/python -m pytest -n 3 --dist worksteal

quick: install
	$(BIN)/python -m pytest -n 2 --dist worksteal $(QUICK)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
