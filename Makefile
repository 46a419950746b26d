PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
FORKSERVER_TESTS ?= tests/iterators/test_drop_in.py tests/fetch/test_retries.py tests/supervision/test_supervision.py \
	tests/checkpoint/test_resume.py
GVISOR_TESTS ?= tests/test_sandboxes.py tests/resources/test_file_offsets.py tests/resources/test_isolation.py

.PHONY: test test-slow test-libraries test-forkserver test-gvisor test-gpu lint demo bench soak services versions

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist loadfile -m "not slow" --ignore tests/libraries $(ARGS)

# Many of these mostly wait. Each interpreter that they start would otherwise compile the package anew.
test-slow: $(VENV)/.dev
	$(BIN)/python -m compileall -q resilient_loader tests/support
	$(BIN)/pytest -n 4 --dist loadfile -m slow --ignore tests/libraries $(ARGS)

# The tests with heavy third-party libraries.
test-libraries: $(VENV)/.libraries
	$(BIN)/pytest -n 2 --dist loadfile tests/libraries $(ARGS)

# With forkserver as the default start method, as on Python 3.14.
test-forkserver: $(VENV)/.dev
	TEST_START_METHOD=forkserver $(BIN)/pytest -n 3 --dist loadfile $(FORKSERVER_TESTS) $(ARGS)

# In gVisor, the sandbox of hosted notebooks and serverless GPUs, with loopback only. Needs root and runsc.
test-gvisor: $(VENV)/.dev
	runsc --network=none --ignore-cgroups do $(abspath $(BIN))/python -m pytest $(GVISOR_TESTS) $(ARGS)

# Needs a GPU, and a build of torch for it.
test-gpu: $(VENV)/.dev
	TEST_GPU=1 $(BIN)/pytest tests/test_real_gpu.py $(ARGS)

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

# Each module is read once, since a new access time can pass for a write: see docs/limits.md.
$(VENV)/.dev $(VENV)/.libraries $(VENV)/.demo $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch setup.cfg
	$(BIN)/pip install --quiet $(TORCH) --editable ".[$*]"
	find $(VENV) "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" -type f -print0 \
		| xargs -0 head -c 1 > /dev/null
	touch $@
