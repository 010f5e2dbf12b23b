"""Logging for the long-running processes. Private."""

import logging


def start_logging(process: str) -> None:
    """Log Forgeway's own progress, and only the warnings of libraries, to standard error."""
    logging.basicConfig(format=f"%(asctime)s {process} %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("forgeway").setLevel(logging.INFO)
