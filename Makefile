PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: chaos demo test check test-vllm test-scaffolds test-slow test-cuda

demo: $(READY)
	$(BIN)/forgeway demo $(ARGS)

test: check
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-vllm: $(READY)
	scripts/install-vllm.sh
	$(BIN)/pytest -m vllm $(ARGS)

test-scaffolds: $(READY)
	scripts/install-scaffolds.sh
	$(BIN)/pytest -m scaffolds $(ARGS)

chaos: $(READY)
	$(BIN)/python -m tests.chaos $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

test-cuda: $(READY)
	$(BIN)/pytest -m cuda $(ARGS)

# make bench NAME=replay ARGS=...; the docs give each figure's command.
bench: $(READY)
	$(BIN)/python -m benchmarks.$(NAME) $(ARGS)

docs: $(READY)
	$(BIN)/python -m scripts.settings_reference

# pip fetches torch, so that its configuration can choose the build (CPU or CUDA); uv is quicker for the rest.
$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Forgeway needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Setting up .venv; the first time takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile uv torch==2.13.0
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@
