PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: test test-libraries lint demo bench soak services versions

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist loadfile --ignore tests/libraries $(ARGS)

# The tests with heavy third-party libraries.
test-libraries: $(VENV)/.libraries
	$(BIN)/pytest -n 2 --dist loadfile tests/libraries $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak $(ARGS)

# The tests on other versions of Python, torch and the dependencies. Needs micromamba.
versions:
	bash .ci/versions $(ARGS)

# SeaweedFS, PostgreSQL and Redis, for the tests that otherwise skip. Needs micromamba.
services: .services/bin/weed

.services/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.services --channel conda-forge seaweedfs postgresql redis-server

# torch comes first, so that nothing else pulls in another build of it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

$(VENV)/.dev $(VENV)/.libraries $(VENV)/.demo $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch setup.cfg
	$(BIN)/pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
