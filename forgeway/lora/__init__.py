"""What the trainer, the built-in engine and vLLM's command line must agree on about an adapter. Private."""
