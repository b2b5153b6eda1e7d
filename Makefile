# PYTHON makes the environment; EXTRA (cu12, cu13 or cpu) overrides the choice from the driver.
PYTHON ?= python3
VENV ?= .venv
export PYTHON VENV EXTRA
PYTEST = $(VENV)/bin/python -m pytest
TWO_AT_ONCE = -n 2 --dist loadfile

.PHONY: demo test test-slow test-gpu test-versions test-extras lint dev-environment

demo:
	@scripts/environment.sh demo
	$(VENV)/bin/spark-gpu-bind demo

dev-environment:
	@scripts/environment.sh dev,torch

test: dev-environment
	$(PYTEST) $(TWO_AT_ONCE)

test-slow: dev-environment
	$(PYTEST) $(TWO_AT_ONCE) -m slow

test-gpu: dev-environment
	$(PYTEST) -m hardware

test-versions: dev-environment
	scripts/test-versions.sh

test-extras: dev-environment
	scripts/test-extras.sh

lint: dev-environment
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
