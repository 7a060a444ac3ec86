PYTHON ?= python3
SCALE ?= demo
BIN := .venv/bin
VERSION := $(shell cat .python-version)
# The name holds the version, so that a .venv of another Python is out of date.
READY := .venv/.installed-$(VERSION)
PRINT_VERSION := -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
ACTUAL_VERSION = $(or $(shell $(PYTHON) $(PRINT_VERSION)),not found)
CREATE_VENV = $(if $(filter $(VERSION),$(ACTUAL_VERSION)),$(PYTHON) -m venv --clear .venv,$(error \
	Python $(VERSION) is required, but $(PYTHON) is $(ACTUAL_VERSION); pass PYTHON=python$(VERSION)))

.PHONY: book browse test lint lab sync lock

book: $(READY)
	$(BIN)/oodlib book --scale $(SCALE)

browse: book
	$(BIN)/pytest tests/site_check.py

# A file on each core; a worker takes about 2 GB.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy oodlib

lab: $(READY)
	$(BIN)/jupyter lab notebooks

CLEAR_OUTPUTS := import json, sys; notebook = json.load(sys.stdin); \
	[c.update(outputs=[], execution_count=None) for c in notebook[\"cells\"] if \"outputs\" in c]; \
	json.dump(notebook, sys.stdout)

# Update each pair from its newer file, and clear the stored outputs. Cell ids are preserved.
sync: $(READY)
	$(BIN)/jupytext --quiet --sync --pipe-fmt ipynb --pipe "$(BIN)/python -c '$(CLEAR_OUTPUTS)'" notebooks/*.py

# torch pins its own GPU libraries, and they differ by platform.
lock:
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip | grep -viE '^(nvidia|cuda|triton)' > requirements.lock

$(READY): pyproject.toml requirements.lock
	$(if $(filter $(VERSION),$(shell $(BIN)/python $(PRINT_VERSION))),,$(CREATE_VENV))
	@echo "Installing the dependencies into .venv: about 3 GB, and several minutes the first time."
	$(BIN)/pip install --only-binary :all: --constraint requirements.lock --editable '.[dev]'
	touch $@
