# PYTHON makes the environment; EXTRA (cu12, cu13 or cpu) overrides the choice from the driver.
PYTHON ?= python3
VENV ?= .venv
export PYTHON VENV EXTRA
# uv installs no bytecode, and without it each of the tests' many processes would compile pandas.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = $(VENV)/bin/python -m pytest
TWO_AT_ONCE = -n 2 --dist loadfile

.PHONY: demo lint dev-environment torch-environment shared-classes
.PHONY: test test-slow test-torch test-clusters test-gpu test-versions test-extras test-thorough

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

test: shared-classes
	$(PYTEST) $(TWO_AT_ONCE)

test-slow: shared-classes
	$(PYTEST) $(TWO_AT_ONCE) -m 'slow and not (hardware or cluster or torch or thorough)'

test-torch: torch-environment
	$(VENV)-torch/bin/python -m pytest $(TWO_AT_ONCE) -m 'torch and not (hardware or cluster)'

test-clusters: dev-environment torch-environment
	$(PYTEST) -m 'cluster and not (hardware or torch or thorough)'
	$(VENV)-torch/bin/python -m pytest -m 'cluster and torch'

test-thorough: shared-classes
	$(PYTEST) -m 'thorough and not hardware'
	THOROUGH=1 scripts/test-versions.sh 'pyspark==4.0.*' 'pyspark==4.1.*' 'pyspark==4.2.*'

test-gpu:
	@scripts/environment.sh dev,dev-torch
	$(PYTEST) -m hardware

test-versions: shared-classes
	scripts/test-versions.sh

test-extras: dev-environment
	scripts/test-extras.sh

lint: dev-environment
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
