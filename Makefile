PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
SERVING := $(VENV)/.installed-serving
DEV := $(VENV)/.installed-dev
PACKAGES := actors backends kernels runtime
BUILT_FROM := setup.cfg setup.py constraints.txt $(wildcard kernels/c/*)

# With this folder on sys.path, transformers would take kernels/ for the PyPI package of that name.
export PYTHONSAFEPATH := 1

# Tests run side by side, so torch's idle threads must sleep instead of spinning. They also start hundreds of
# processes, each of which would compile the source again if no bytecode were kept.
TESTS := test test-slow test-install test-backends test-engines
$(TESTS): export OMP_WAIT_POLICY := passive
$(TESTS): export PYTHONDONTWRITEBYTECODE :=

.PHONY: help install run demo test test-slow test-install test-gpu test-backends test-engines lint bench bench-gpu sweep soak soak-cluster reference

help: ## List the targets. ARGS="..." passes arguments to any of them
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-15s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(DEV) ## Install kvtier, and what its tests need, into .venv

run: $(SERVING) ## Serve a model on port 30000
	@exec $(BIN)/kvtier serve $(ARGS)

demo: $(SERVING) ## Time one long prompt: cold, then from each tier
	@exec $(BIN)/kvtier demo $(ARGS)

test: $(DEV) ## Run the tests, on up to four cores
	$(BIN)/pytest -m "not slow" --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: $(DEV) ## Run the long tests
	$(BIN)/pytest -m slow $(ARGS)

test-install: $(DEV) ## Install by pip in new venvs, with the newest and the oldest dependencies, and serve
	$(BIN)/pytest tests/integration/installs.py $(ARGS)

test-gpu: $(DEV) ## Run the tests that need a CUDA device
	$(BIN)/pytest -m gpu $(ARGS)

test-backends: $(DEV) ## Install the real stores and their clients, and test each backend against them
	$(if $(filter true,$(CI)),REQUIRE_STORES=1) $(BIN)/python tests/support/store_clients.py -m pytest tests/backends/real $(ARGS)

test-engines: $(DEV) ## Install vLLM and SGLang, each in a venv of its own, and run the plug-ins in their servers
	python=$$($(BIN)/python benchmarks/peers.py sglang) && "$$python" -m pytest tests/actors/engines/sglang $(ARGS)
	python=$$($(BIN)/python benchmarks/peers.py vllm) && "$$python" -m pytest tests/actors/engines/vllm $(ARGS)

# mypy does not follow setup.cfg's package_dir, so it is shown the packages under their installed names.
lint: $(DEV) ## Check the style, the types and the direction of imports
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	@mkdir -p build/typing/kvtier
	@for name in $(PACKAGES); do ln -sfn ../../../$$name build/typing/kvtier/$$name; done
	MYPYPATH=build/typing $(BIN)/mypy $(PACKAGES:%=-p kvtier.%)
	$(BIN)/lint-imports

bench: $(DEV) ## Run the benchmarks
	$(BIN)/python benchmarks/all.py $(ARGS)

bench-gpu: $(DEV) ## Run the benchmarks that need a CUDA device
	$(BIN)/python benchmarks/gpu.py $(ARGS)

sweep: $(DEV) ## Try the server and the transformers plug-in on every causal architecture
	PYTHONPATH=tests $(BIN)/python tests/actors/model/sweep.py $(ARGS)
	PYTHONPATH=tests $(BIN)/python tests/actors/engines/transformers/sweep.py $(ARGS)

soak: $(DEV) ## Run the fault simulator for a million steps
	PYTHONPATH=tests $(BIN)/python tests/simulation/soak.py $(ARGS)

soak-cluster: $(DEV) ## Kill actors and damage the store under traffic, for ten minutes
	PYTHONPATH=tests $(BIN)/python tests/integration/soak_cluster.py $(ARGS)

reference: $(DEV) ## Write the tables in docs/reference/ anew from the code
	$(BIN)/python tests/support/reference_pages.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvtier needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(SERVING): $(BUILT_FROM) | $(BIN)/pip
	$(PIP) --editable .
	@touch $@

$(DEV): $(BUILT_FROM) | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	@touch $@ $(SERVING)
