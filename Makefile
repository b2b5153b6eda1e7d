# PYTHON makes the environment; EXTRA (cu12, cu13 or cpu) overrides the choice from the driver.
PYTHON ?= python3
VENV ?= .venv
# The number of pytest's processes. With 0, it runs the tests itself.
WORKERS ?= 2
export PYTHON VENV EXTRA WORKERS
# uv installs no bytecode, and without it each of the tests' many processes would compile pandas.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = $(VENV)/bin/python -m pytest
TORCH_PYTEST = $(VENV)-torch/bin/python -m pytest
BY_FILE = -n $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo lint dev-environment torch-environment shared-classes torch-classes
.PHONY: test test-slow test-torch test-clusters test-gpu test-versions test-lowest test-extras
.PHONY: test-thorough

demo:
	@scripts/environment.sh demo
	$(VENV)/bin/spark-gpu-bind demo

dev-environment:
	@scripts/environment.sh dev

# PyPI's PyTorch is a CUDA build of several gigabytes, so it has an environment of its own.
torch-environment:
	@VENV=$(VENV)-torch EXTRA=cpu scripts/environment.sh dev,dev-torch

shared-classes: dev-environment
	@$(VENV)/bin/python scripts/share-classes.py

torch-classes: torch-environment
	@$(VENV)-torch/bin/python scripts/share-classes.py

test: shared-classes
	$(PYTEST) $(BY_FILE)

test-slow: shared-classes
	$(PYTEST) $(BY_FILE) -m 'slow and not (hardware or cluster or torch or thorough)'

test-torch: torch-classes
	$(TORCH_PYTEST) $(BY_FILE) -m 'torch and not (hardware or cluster or thorough)'

test-clusters: torch-classes
	$(TORCH_PYTEST) -m 'cluster and not (hardware or thorough)'

test-thorough: shared-classes torch-classes
	$(TORCH_PYTEST) -m 'thorough and not hardware'
	THOROUGH=1 scripts/test-versions.sh
	THOROUGH=1 scripts/test-lowest.sh

test-gpu:
	@scripts/environment.sh dev,dev-torch
	$(PYTEST) -m hardware

test-versions: shared-classes
	scripts/test-versions.sh

test-lowest:
	scripts/test-lowest.sh

test-extras: dev-environment
	scripts/test-extras.sh

lint: dev-environment
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
