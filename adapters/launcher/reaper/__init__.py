"""The reaper: a process that starts, bounds and ends the processes of one episode.

`connection.py` is the launcher's side. The other modules run in the reaper, with the standard library alone.
"""
