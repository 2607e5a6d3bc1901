PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --editable
# This one downloads a model and needs a data file, so it runs only when it is named.
PRETRAINED := notebooks/8_a_pretrained_classifier_that_declines.ipynb
NOTEBOOKS := $(filter-out $(PRETRAINED),$(wildcard notebooks/*.ipynb))

.PHONY: demo test lint docs notebooks refresh-notebooks install-all $(NOTEBOOKS) $(PRETRAINED)

demo: $(VENV)/installed-plot
	$(BIN)/vogn-optax $(FLAGS)

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict

# Executes each notebook and leaves the file alone; refresh-notebooks stores the new outputs.
notebooks: $(NOTEBOOKS)

refresh-notebooks: EXECUTE_FLAGS = --inplace
refresh-notebooks: notebooks

$(PRETRAINED): $(VENV)/installed-pretrained
$(NOTEBOOKS) $(PRETRAINED): $(VENV)/installed-docs
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter-execute --timeout 300 $(EXECUTE_FLAGS) $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "Python 3.11 or newer is needed: make PYTHON=python3.11 ..."; exit 1; }
	$(PYTHON) -m venv $(VENV)

# One installation for lint, docs and notebooks, so that they can run side by side.
install-all: $(BIN)/python
	$(INSTALL) ".[test,docs]"
	@touch $(VENV)/installed-test $(VENV)/installed-docs

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[$*]"
	@touch $@
