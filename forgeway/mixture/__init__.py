"""What the gateway, the built-in engine and the trainer share about mixtures of experts. Private.

A token's *routes* are the experts that each layer chose for it.
"""
