# `make bench` and `make test` each set up all that they need, in $(VENV).

# `jax`, with the plugin for this machine's accelerator.
JAX = $(shell $(if $(filter file undefined,$(origin PYTHON)),python3,$(PYTHON)) -m tools.jax_requirement)
# Mosaic GPU needs a JAX that Python 3.11 cannot install.
NEWER_PYTHONS = $(foreach x,3.12 3.13 3.14,$(shell python$x -c 'print("python$x")' 2>/dev/null))
PYTHON ?= $(firstword $(if $(findstring cuda,$(JAX)),$(NEWER_PYTHONS)) python3)
VENV ?= .venv

# Without a RANGE: the last three commits, on one workload of each op and a few dispatch cases.
ifeq ($(RANGE),)
BENCH_ARGS ?= --bench '^limits\.' --bench '^dispatch\.(Eager|Jit)' \
	--bench '(completion|baseline|call_bytes)\(.(bhsd_f32|rows_bf16|256_f32|token_f32|2000_f32|batch64_bf16)@'
endif

INSTALLED := $(VENV)/.installed
NATIVE_SOURCES := $(shell find kernellib -type f ! -name '*.py*' ! -name '*.so')

.PHONY: bench test install docs

bench: $(INSTALLED)
	"$(VENV)/bin/python" -m kbench run $(if $(RANGE),'$(RANGE)') $(BENCH_ARGS)
	@echo "For plain asv commands, first run: . $(VENV)/bin/activate"

test: $(INSTALLED)
	"$(VENV)/bin/python" -m pytest -n 2 -m "not slow" $(PYTEST_ARGS)

install: $(INSTALLED)

docs: $(INSTALLED)
	"$(VENV)/bin/python" -m tools.api_reference

# asv's builds share this cache of compiled C++.
$(INSTALLED): setup.cfg setup.py pyproject.toml */requirements.txt $(NATIVE_SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kernellib needs Python 3.11 or newer; name one with PYTHON=")'
	@test -n '$(JAX)'
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "cuda" in "$(JAX)" and \
		"a GPU needs Python 3.12 or newer; name one with PYTHON=, or set KBENCH_DEVICE=cpu")'
	test -x "$(VENV)/bin/pip" || $(PYTHON) -m venv "$(VENV)"
	KERNELLIB_BUILD_CACHE="$${KERNELLIB_BUILD_CACHE:-$$PWD/.asv/env/objects}" \
		"$(VENV)/bin/python" -m pip install --quiet --editable ".[test]" '$(JAX)'
	touch "$@"
