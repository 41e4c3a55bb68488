PYTHON ?= python3
PRESET ?= full
BIN := .venv/bin
# The reference for rowlane.nixl. It runs on a CPU without the CUDA packages that it asks for.
NIXL := nixl==1.5.2 nixl-cu12==1.5.2

.PHONY: test demo bench gpu gpu-inputs

test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2

demo: .venv/demo.installed
	$(BIN)/python examples/flights.py

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks run --preset $(PRESET)
	$(BIN)/python -m benchmarks compare --record $(COMPARE)
	$(BIN)/python -m benchmarks report

# It installs nothing, and uses the machine's own Python, so that it works offline.
gpu: export ROWLANE_TEST_DEVICE ?= cuda
gpu: export PYTHONPATH := src:$(PYTHONPATH)
gpu:
	$(PYTHON) -m pytest -n 4 tests/gpu
	$(PYTHON) -m benchmarks run --preset gpu

gpu-inputs: .venv/dev.installed
	$(BIN)/python -m benchmarks gpu-inputs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(if $(filter demo,$*),,$(BIN)/python -m pip install --quiet --no-deps $(NIXL))
	touch $@
