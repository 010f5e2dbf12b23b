"""`--ray`: episodes run on the nodes of a Ray cluster, while the driver and the admin key stay here.

`executors.py` plays each episode through `workers.py`, which keeps the actors of `worker.py` on the nodes.
"""
