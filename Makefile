PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
CUDA ?= cuda13
BIN := $(VENV)/bin
# DoWhy's metadata excludes Python 3.14, on which it runs.
INSTALL := $(BIN)/python -m pip install --quiet --ignore-requires-python --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-full lint references gpu-check

demo: $(VENV)/.library-installed
	$(BIN)/python -m jaxft.finetune --generator mixed

test: lint
	$(PYTEST) -m "not slow"

# The slow tests too, and XLA's usual optimisations.
test-full: lint
	XLA_FLAGS= $(PYTEST)

lint: references
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports --no-cache

# The test environment, with every backbone's own package.
references: $(VENV)/.test-installed $(VENV)/references/tabdpt_1_1 $(VENV)/references/tabdpt_1_3

# Parity, bfloat16 and cuDNN against float32, and speed beside PyTorch. Writes gpu-check.json.
gpu-check: references
	$(INSTALL) "jax[$(CUDA)]"
	$(BIN)/python -c "import jax, torch; assert jax.devices('gpu') and torch.cuda.is_available()"
	$(BIN)/python -m experiments.speed.gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# TabDPT's versions share an import name, and both pin an older hub client.
TABDPT_1_1 := 1.1.14
TABDPT_1_3 := 1.3.2
$(VENV)/references/tabdpt_%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ tabdpt==$(TABDPT_$*)

$(VENV)/.library-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[scm]"
	touch $@

$(VENV)/.test-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[scm,test]"
	touch $@
