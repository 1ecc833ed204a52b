PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PROGRAMS ?= 10000
SEED ?= 0
OUT ?= gpu-results

# DEVICE=sim runs the demo, the fuzzer or gpu-check on the simulated accelerator.
ifeq ($(DEVICE),sim)
ON_DEVICE := PYTHONPATH=tests $(BIN)/python -m simulator
DEMO_ARGS := --ranks 2 --steps 5
else ifeq ($(DEVICE),)
ON_DEVICE := $(BIN)/python
else
$(error DEVICE is "$(DEVICE)". Give DEVICE=sim, or leave it out for this machine's own device)
endif

.PHONY: demo test lint fuzz sanitize test-install test-megatron-newest test-newest-torch bench gpu-check

demo: $(READY)
	$(ON_DEVICE) -m gradbuf check
	$(ON_DEVICE) examples/two_decoders.py $(DEMO_ARGS) $(if $(TEXT),--text "$(TEXT)")

test: $(READY)
	$(BIN)/python -m pytest -q
	$(BIN)/python -m pytest -q --device sim --programs 60

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/clang-format --dry-run --Werror csrc/* tests/simulator/csrc/*

fuzz: $(READY)
	$(BIN)/python -m pytest -q -s --timeout 0 tests/test_fuzz.py --programs $(PROGRAMS) --fuzz-seed $(SEED) $(if $(DEVICE),--device $(DEVICE))

sanitize: $(READY)
	bash scripts/sanitize.sh $(BIN)/python

# Also changes torch under an installed gradbuf, which downloads that version.
OTHER_TORCH ?= 2.11.0
test-install: $(READY)
	$(BIN)/python -m pytest -q tests/test_install.py --other-torch $(OTHER_TORCH)

# The newest Megatron Core needs Python 3.12, and so an environment of its own.
NEWEST_PYTHON ?= python3.12
test-megatron-newest:
	$(NEWEST_PYTHON) scripts/setup_env.py $(VENV)-megatron dev,megatron
	$(VENV)-megatron/bin/python -m pip install --quiet --upgrade megatron-core
	$(VENV)-megatron/bin/python -m pytest -q tests/test_megatron.py

bench: $(VENV)-bench/.ready
	$(VENV)-bench/bin/python benchmarks/run.py $(ARGS)

# Offline: it uses the Python and torch that are already there.
gpu-check:
	$(PYTHON) scripts/gpu_check.py "$(OUT)"

$(READY): pyproject.toml setup.py scripts/setup_env.py
	$(PYTHON) scripts/setup_env.py $(VENV)
	touch $@

# The frameworks import DeepSpeed wherever they find it, so the peers lie over .venv, not in it.
$(VENV)-bench/.ready: $(READY)
	$(BIN)/python scripts/setup_env.py $(VENV)-bench bench
	touch $@
