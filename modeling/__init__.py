"""The torch code that the trainer and the built-in engine share: reading checkpoints, and a mixture's layers. Private."""
