PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PROGRAMS ?= 10000
HISTORIES ?= 2000
SEED ?= 0
OUT ?= gpu-results
WORKERS ?= 2
# A file's tests share their ranks.
IN_PARALLEL := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

# DEVICE=sim runs the demo, the fuzzer or gpu-check on the simulated accelerator.
ifeq ($(DEVICE),sim)
ON_DEVICE := PYTHONPATH=tests $(BIN)/python -m simulator
DEMO_ARGS := --ranks 2 --steps 5
else ifeq ($(DEVICE),)
ON_DEVICE := $(BIN)/python
else
$(error DEVICE is "$(DEVICE)". Give DEVICE=sim, or leave it out for this machine's own device)
endif

.PHONY: demo test lint fuzz sanitize test-install test-megatron-newest test-newest-torch test-torch-ddp bench gpu-check

demo: $(READY)
	$(ON_DEVICE) -m gradbuf check
	$(ON_DEVICE) examples/two_decoders.py $(DEMO_ARGS) $(if $(TEXT),--text "$(TEXT)")

test: $(READY)
	$(BIN)/python -m pytest -q $(IN_PARALLEL)
	$(BIN)/python -m pytest -q $(IN_PARALLEL) --device sim --programs 60 --histories 30

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests -name "*.cpp" -o -name "*.h")

fuzz: $(READY)
	$(BIN)/python -m pytest -q -s --timeout 0 tests/test_fuzz.py --programs $(PROGRAMS) \
		--histories $(HISTORIES) --fuzz-seed $(SEED) $(if $(DEVICE),--device $(DEVICE))

sanitize: $(READY)
	bash scripts/sanitize.sh $(BIN)/python $(IN_PARALLEL)

# The tests of DDP that torch's wheel ships, with gradbuf in its place.
test-torch-ddp: $(READY)
	$(BIN)/python -m pytest -q -rs tests/torch_suite/ddp_tests.py $(ARGS)

# Also changes torch under an installed gradbuf, which downloads that version.
OTHER_TORCH ?= 2.11.0
test-install: $(READY)
	$(BIN)/python -m pytest -q tests/project/test_install.py --other-torch $(OTHER_TORCH)

# The newest Megatron Core needs Python 3.12, and so an environment of its own.
NEWEST_PYTHON ?= python3.12
test-megatron-newest:
	$(NEWEST_PYTHON) scripts/setup_env.py $(VENV)-megatron dev,megatron
	$(VENV)-megatron/bin/python -m pip install --quiet --upgrade megatron-core
	$(VENV)-megatron/bin/python -m pytest -q tests/integrations/test_megatron.py

# Whatever pip gives today, in an environment of its own. It is a CUDA build of several GB.
CORE_TESTS := tests/test_fuzz.py tests/project/test_simulator.py \
	$(addprefix tests/,comm buffers engine checkpointing) \
	$(patsubst %,tests/ddp/test_%.py,construction join pipelining torch_surface) \
	$(patsubst %,tests/optim/test_%.py,optimizers settings)
test-newest-torch:
	$(NEWEST_PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/python -m pip install --quiet --upgrade torch --editable . pytest pytest-timeout hypothesis
	$(VENV)-newest/bin/python -m pytest -q $(CORE_TESTS) $(ARGS)
	$(VENV)-newest/bin/python -m pytest -q $(CORE_TESTS) --device sim --programs 60 --histories 30 $(ARGS)

bench: $(VENV)-bench/.ready
	$(VENV)-bench/bin/python benchmarks/run.py $(ARGS)

# Offline: it uses the Python and torch that are already there.
gpu-check: $(if $(DEVICE),$(READY))
	$(if $(DEVICE),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py "$(OUT)" $(if $(DEVICE),--device $(DEVICE)) $(ARGS)

$(READY): pyproject.toml setup.py scripts/setup_env.py
	$(PYTHON) scripts/setup_env.py $(VENV)
	touch $@

# The frameworks import DeepSpeed wherever they find it, so the peers lie over .venv, not in it.
$(VENV)-bench/.ready: $(READY)
	$(BIN)/python scripts/setup_env.py $(VENV)-bench bench
	touch $@
