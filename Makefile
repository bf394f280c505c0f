PYTHON ?= python3
# pip prefers the CPU build, 2.13.0+cpu, wherever one of its indexes offers it.
REQUIREMENT := torch==$(or $(patsubst torch==%,%,$(TORCH)),2.13.0)

# Another TORCH gets an environment of its own. A GPU needs the torch that was built for it, so DEVICE alone
# takes the Python at hand, as VENV= does. Then nothing is installed or downloaded.
ifneq ($(TORCH),)
VENV ?= .venv-$(patsubst torch==%,%,$(TORCH))
else ifeq ($(filter-out cpu standin,$(DEVICE)),)
VENV ?= .venv
endif

ifeq ($(VENV),)
RUN := HF_HUB_OFFLINE=1 $(PYTHON)
OFFLINE := --skip-missing -m "not download"
else
RUN := $(VENV)/bin/python
endif
installed = $(if $(VENV),$(VENV)/.$(1))
ON_DEVICE := $(addprefix --device ,$(filter-out cpu,$(DEVICE)))
PYTEST := $(RUN) -m pytest -q -n 2 --dist worksteal $(OFFLINE) $(ON_DEVICE)
# Few of the installed files are ever imported, and compiling them all would take most of pip's time.
INSTALL := $(RUN) -m pip install -q --no-compile $(REQUIREMENT)
# So the first import must keep its bytecode. Otherwise every process compiles torch again, for several seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test integration lint package sweep bench

demo: $(call installed,base) $(if $(MODEL),$(call installed,pretrained))
	$(RUN) -m examples.demo $(if $(MODEL),--model "$(MODEL)") $(if $(TEXT),--text "$(TEXT)")

test: $(call installed,dev)
	$(PYTEST) $(if $(filter standin,$(DEVICE)),tests/devices,--ignore tests/integration) $(ARGS)

# The notebooks, pretrained models, peers, a sample of the sweep, and tests/devices on the stand-in.
integration: $(call installed,dev)
	$(PYTEST) tests/integration $(ARGS)

lint: $(call installed,dev)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(if $(VENV),$(VENV)/bin/)lint-imports

# The wheel, and an install from git, each in a fresh environment and outside the checkout.
package:
	PYTHON=$(PYTHON) TORCH=$(REQUIREMENT) .ci/package

sweep: $(call installed,sweep)
	$(RUN) -m tests.sweep $(ARGS)

bench: $(call installed,bench)
	$(RUN) -m benchmarks $(ON_DEVICE) $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.pretrained $(VENV)/.bench $(VENV)/.dev $(VENV)/.sweep: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) -e ".[$*]"
# Some peers require torchvision and never use it. A build of it for another torch would break transformers.
	$(RUN) -c "import torchvision" 2>/dev/null || $(RUN) -m pip uninstall -qy torchvision
	touch $@
