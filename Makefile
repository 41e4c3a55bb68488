PYTHON ?= python3
PRESET ?= full
VERSIONS ?= 3.11 3.12 3.13 3.14 lowest
ENVS ?= $(CURDIR)/.tools/envs
CLIENTS ?= $(ENVS)/clients
ARGS ?= -n 2 --dist worksteal
QUICK := tests/features tests/dataset/test_reading.py tests/loader tests/queue tests/test_exports.py
BIN := .venv/bin
# The reference for rowlane.nixl. It runs on a CPU without the CUDA packages that it asks for.
NIXL := nixl==1.5.2 nixl-cu12==1.5.2
# Bytecode is made on first use, and kept: the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs test quick frameworks clients versions demo bench gpu gpu-inputs

test: .venv/dev.installed $(if $(shell command -v micromamba),.tools/bin/weed)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(ARGS)

# The main job, from files to batches, in about a minute.
quick: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/pytest $(ARGS) $(QUICK)

# The recipes for Keras, JAX, TorchRec and Transformers. TorchRec would ask for CUDA's FBGEMM.
frameworks: .venv/frameworks.installed
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	$(BIN)/pytest tests/frameworks/heavy

# Ray, vLLM and SGLang on rowlane.nixl, in a network that has only loopback.
clients: $(CLIENTS)/installed
	unshare --map-root-user --net sh -c 'ip link set lo up && \
		$(CLIENTS)/bin/python -m pytest -W default --disable-warnings tests/nixl_api/clients'

# It sees .venv's packages, and changes none of them.
$(CLIENTS)/installed: $(wildcard tests/nixl_api/clients/*.txt) | .venv/dev.installed
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$(echo $(abspath $(BIN)/..)/lib/python*/site-packages)')" \
		> $$(echo $(@D)/lib/python*/site-packages)/shared.pth
	$(@D)/bin/python -m pip install --quiet --no-compile -r tests/nixl_api/clients/imported.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps -r tests/nixl_api/clients/alone.txt
	touch $@

# The tests on each of VERSIONS. With UV_TORCH_BACKEND=cpu, torch comes without gigabytes of CUDA.
versions: $(VERSIONS:%=test-%)

# Each has a compile cache of its own, which another release of Numba would overwrite.
test-%: $(ENVS)/%/installed .tools/bin/weed
	NUMBA_CACHE_DIR=$(ENVS)/$*/numba $(ENVS)/$*/bin/pytest $(ARGS)

.PRECIOUS: $(ENVS)/%/bin/uv $(ENVS)/%/installed
$(ENVS)/%/bin/uv:
	micromamba create --yes --quiet --prefix $(ENVS)/$* --channel conda-forge uv python=$(*:lowest=3.11)

# NIXL takes the build for torch's own CUDA, which is 13 on PyPI.
# "lowest" has each dependency at its declared bound, and the newest of all else that suits those.
$(ENVS)/%/installed: pyproject.toml | $(ENVS)/%/bin/uv
	$(if $(filter lowest,$*),$| pip compile --quiet --python $(@D) --resolution lowest-direct \
		--no-deps --extra torch pyproject.toml,true) > $(@D)/bounds.txt
	echo $(if $(filter lowest,$*),torch) > $(@D)/unpinned.txt
	$| pip install --quiet --python $(@D) --constraints $(@D)/bounds.txt \
		--overrides $(@D)/unpinned.txt --editable ".[dev]"
	$(if $(filter Linux,$(shell uname)),$| pip install --quiet --python $(@D) --no-deps $(NIXL) \
		nixl-cu13==1.5.2)
	touch $@

docs: .venv/dev.installed
	$(BIN)/python docs/make_api.py > docs/api.md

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
gpu: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
gpu:
	$(PYTHON) -m benchmarks.gpu $(if $(PARTS),--only $(PARTS)) $(if $(RESULTS),--results "$(RESULTS)") \
		$(if $(LIMIT),--seconds $(LIMIT))

gpu-inputs: .venv/dev.installed
	$(BIN)/python -m benchmarks.gpu.inputs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	$(if $(filter demo,$*),,$(BIN)/python -m pip install --quiet --no-deps $(NIXL))
	touch $@
