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

.PHONY: demo test lint package sweep bench

demo: $(call installed,base) $(if $(MODEL),$(call installed,pretrained))
	$(RUN) -m examples.demo $(if $(MODEL),--model "$(MODEL)") $(if $(TEXT),--text "$(TEXT)")

test: $(call installed,dev)
	$(RUN) -m pytest -q -n 2 $(OFFLINE) $(ON_DEVICE) $(if $(filter standin,$(DEVICE)),tests/devices) $(ARGS)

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
	$(RUN) -m pip install -q $(REQUIREMENT) -e .
	touch $@

$(VENV)/.pretrained $(VENV)/.bench $(VENV)/.dev $(VENV)/.sweep: $(VENV)/.%: $(VENV)/.base
	$(RUN) -m pip install -q $(REQUIREMENT) -e ".[$*]"
# Some peers require torchvision and never use it. A build of it for another torch would break transformers.
	$(RUN) -c "import torchvision" 2>/dev/null || $(RUN) -m pip uninstall -qy torchvision
	touch $@
