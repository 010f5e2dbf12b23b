"""`forgeway run`, `forgeway eval` and their Python functions: any agent, on any tasks. Private."""
