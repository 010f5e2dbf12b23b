"""A pytest plugin that sets the tests' environment. pyproject.toml loads it before any library can read a variable."""

import os

for name in [name for name in os.environ if name.startswith(("FORGEWAY_", "OPENAI_", "ANTHROPIC_"))]:
    del os.environ[name]
# The models are tiny, and several processes share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# As the `forgeway` command does; the fork server imports the Hub's client before any command runs.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
