"""The gateway: protocols, tokens in and out, the engine fleet and the control API. Private; never imports torch."""
