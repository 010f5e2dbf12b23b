"""The agent's side. Never imports torch or the pool."""
