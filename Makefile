PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip prefers the CPU build, 2.13.0+cpu, wherever one of its indexes offers it.
TORCH := torch==2.13.0

.PHONY: demo test lint package sweep bench

demo: $(VENV)/.base $(if $(MODEL),$(VENV)/.pretrained)
	$(BIN)/python examples/demo.py $(if $(MODEL),--model "$(MODEL)") $(if $(TEXT),--text "$(TEXT)")

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The wheel, and an install from git, each in a fresh environment and outside the checkout.
package:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/package

sweep: $(VENV)/.dev
	$(BIN)/python -m tests.sweep $(ARGS)

# Two peers require torchvision and never use it. A build of it for another torch would break transformers.
bench: $(VENV)/.bench
	$(BIN)/python -c "import torchvision" 2>/dev/null || $(BIN)/pip uninstall -qy torchvision
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

$(VENV)/.pretrained $(VENV)/.bench $(VENV)/.dev: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@
