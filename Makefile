PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test bench

demo: .venv/built
	$(BIN)/ppmn demo

test: .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

bench: .venv/built
	$(BIN)/pytest -q benchmarks --long --results docs/speed.json
	$(BIN)/python -m benchmarks.report

.venv/built: pyproject.toml setup.py $(wildcard csrc/*.h csrc/builds/*.cpp)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]'
	touch $@
