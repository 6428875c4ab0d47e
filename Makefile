# `make bench` and `make test` each set up all that they need, in $(VENV).

PYTHON ?= python3
VENV ?= .venv

# Without a RANGE: the last three commits, on one workload of each op and a few dispatch cases.
ifeq ($(RANGE),)
BENCH_ARGS ?= --bench '^limits\.' --bench '^dispatch\.(Eager|Jit)' \
	--bench '(completion|baseline|call_bytes)\(.(bhsd_f32|rows_bf16|256_f32|token_f32|2000_f32|batch64_bf16)@'
endif

INSTALLED := $(VENV)/.installed
NATIVE_SOURCES := $(shell find kernellib -type f ! -name '*.py*' ! -name '*.so')

.PHONY: bench test install

bench: $(INSTALLED)
	"$(VENV)/bin/python" -m kbench run $(if $(RANGE),'$(RANGE)') $(BENCH_ARGS)
	@echo "For plain asv commands, first run: . $(VENV)/bin/activate"

test: $(INSTALLED)
	"$(VENV)/bin/python" -m pytest -n 2 -m "not slow" $(PYTEST_ARGS)

install: $(INSTALLED)

# asv's builds share this cache of compiled C++.
$(INSTALLED): setup.cfg setup.py pyproject.toml $(NATIVE_SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kernellib needs Python 3.11 or newer; name one with PYTHON=")'
	test -x "$(VENV)/bin/pip" || $(PYTHON) -m venv "$(VENV)"
	KERNELLIB_BUILD_CACHE="$${KERNELLIB_BUILD_CACHE:-$$PWD/.asv/env/objects}" \
		"$(VENV)/bin/python" -m pip install --quiet --editable ".[test]"
	touch "$@"
