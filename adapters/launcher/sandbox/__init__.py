"""`--sandbox`: the agent, and code that it wrote, run under bubblewrap or in a container.

`view.py` decides which files a sandbox shows, and `verifier.py` how a verifier runs. `episode.py` wraps an episode's
commands in `enter.py`, the program that starts each sandbox.
"""
