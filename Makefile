PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PROGRAMS ?= 10000
SEED ?= 0
OUT ?= gpu-results

.PHONY: demo test lint fuzz sanitize test-install bench gpu-check

demo: $(READY)
	$(BIN)/python -m gradbuf check
	$(BIN)/python examples/two_decoders.py $(if $(TEXT),--text "$(TEXT)")

test: $(READY)
	$(BIN)/python -m pytest -q

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*.cpp csrc/*.h

fuzz: $(READY)
	$(BIN)/python -m pytest -q -s --timeout 0 tests/test_fuzz.py --programs $(PROGRAMS) --fuzz-seed $(SEED)

sanitize: $(READY)
	bash scripts/sanitize.sh $(BIN)/python

# Also changes torch under an installed gradbuf, which downloads that version.
OTHER_TORCH ?= 2.11.0
test-install: $(READY)
	$(BIN)/python -m pytest -q tests/test_install.py --other-torch $(OTHER_TORCH)

bench: $(READY)
	$(BIN)/python benchmarks/gradient_path.py
	$(BIN)/python benchmarks/optimizer_step.py

# Offline: it uses the Python and torch that are already there.
gpu-check:
	$(PYTHON) scripts/gpu_check.py "$(OUT)"

$(READY): pyproject.toml setup.py scripts/setup_env.py
	$(PYTHON) scripts/setup_env.py $(VENV)
	touch $@
