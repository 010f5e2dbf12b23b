"""Other people's environments, one module each. `launcher/tasks/environments.py` says what such a module provides.

Invariants:
- The tasks, the prompts and the reward are the library's own.
- A failure of the library is an error, never a reward of 0.
- Nothing is uploaded, and no hosted service is used unless an option names it.
"""
