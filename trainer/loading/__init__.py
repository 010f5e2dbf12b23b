"""Spreading a model over the ranks: FSDP's shards, each read from the checkpoint by its own rank, and the experts."""
