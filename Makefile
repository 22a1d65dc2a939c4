# h5py and ONNX Runtime have no wheels for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin
CUDA_OF_TORCH = import torch; print(torch.version.cuda.split(".")[0])

.PHONY: demo test bench

demo: .venv/built
	$(BIN)/ppmn demo

test: .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

bench: .venv/built
	$(BIN)/pytest -q benchmarks --long --results docs/speed.json
	$(BIN)/python -m benchmarks.report

.venv/built: pyproject.toml setup.py $(wildcard csrc/*.h csrc/builds/*.cpp)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]'
	! nvidia-smi -L 2>/dev/null || $(BIN)/pip install -e ".[cuda$$($(BIN)/python -c '$(CUDA_OF_TORCH)')]"
	touch $@
