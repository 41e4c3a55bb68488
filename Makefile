PYTHON ?= python3
PRESET ?= full
BIN := .venv/bin
# The reference for rowlane.nixl. It runs on a CPU without the CUDA packages that it asks for.
NIXL := nixl==1.5.2 nixl-cu12==1.5.2
# Bytecode is made on first use, and kept: the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo bench gpu gpu-inputs

test: .venv/dev.installed $(if $(shell command -v micromamba),.tools/bin/weed)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal

demo: .venv/demo.installed
	$(BIN)/python examples/flights.py

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks run --preset $(PRESET)
	$(BIN)/python -m benchmarks compare --record $(COMPARE)
	$(BIN)/python -m benchmarks report

# The S3 server that the object-store tests start. They are skipped without it.
.tools/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge seaweedfs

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
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	$(if $(filter demo,$*),,$(BIN)/python -m pip install --quiet --no-deps $(NIXL))
	touch $@
