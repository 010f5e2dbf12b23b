PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The tests start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench experiments docs sample chaos demo test check test-vllm test-scaffolds test-slow test-cuda test-ray test-environments

demo: $(READY)
	$(BIN)/forgeway demo $(ARGS)

# Three workers keep two cores busy, since many tests wait for a lease, a poll or another process.
test: check
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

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

test-ray: $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode ray==2.61.0
	HF_HUB_OFFLINE=1 $(BIN)/python -m tests.support.network -m ray $(ARGS)

test-environments: $(READY)
	scripts/install-environments.sh
	$(BIN)/python -m tests.support.network -m environments tests/adapters/environments $(ARGS)

sample: $(READY)
	$(BIN)/python -m tests.formats.sample

chaos: $(READY)
	$(BIN)/python -m tests.chaos $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

test-cuda: $(READY)
	$(BIN)/pytest -m cuda $(ARGS)

# TAU_BENCH is the path of tau-bench's historical_trajectories/gpt-4o-airline.json. It takes about an hour.
bench: $(READY)
	@test -f "$(TAU_BENCH)" || { echo "error: give the tau-bench file: make bench TAU_BENCH=gpt-4o-airline.json"; exit 1; }
	test -x .venv-peers/bin/agl-server || { $(BIN)/uv venv --clear --python '>=3.12' .venv-peers && \
		$(BIN)/uv pip install --python .venv-peers agentlightning==1.0.2 rllm-model-gateway==0.1.0 uvloop httptools; }
	$(BIN)/python -m benchmarks.replay "$(TAU_BENCH)" --peers .venv-peers
	$(BIN)/python -m benchmarks.streams --peers .venv-peers
	$(BIN)/python -m benchmarks.histories
	$(BIN)/python -m benchmarks.text
	$(BIN)/python -m benchmarks.routing "$(TAU_BENCH)"
	$(BIN)/python -m benchmarks.builtin_engine
	scripts/install-vllm.sh
	$(BIN)/python -m benchmarks.swaps
	$(BIN)/python -m benchmarks.step --tau-bench "$(TAU_BENCH)" turns single tau-bench
	$(BIN)/python -m benchmarks.tree --tau-bench "$(TAU_BENCH)"
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.long_episode
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.offline "$(TAU_BENCH)"
	$(BIN)/python -m benchmarks.big_pool
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.launcher
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.dashboard_episodes

experiments: $(READY)
	$(BIN)/python examples/experiments/losses.py $(ARGS)
	$(BIN)/python examples/experiments/window.py $(ARGS)
	$(BIN)/python examples/experiments/parallel.py $(ARGS)
	$(BIN)/python examples/experiments/context.py $(ARGS)
	$(BIN)/python examples/experiments/schema.py $(ARGS)
	$(BIN)/python examples/experiments/domains.py $(ARGS)
	$(BIN)/python examples/experiments/speed.py $(ARGS)
	$(BIN)/python examples/experiments/format.py $(ARGS)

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
