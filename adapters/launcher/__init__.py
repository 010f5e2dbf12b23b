"""`forgeway run` and `forgeway eval`: any agent program, on files of tasks. Private."""
