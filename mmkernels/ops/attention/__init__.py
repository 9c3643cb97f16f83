"""Non-causal attention for vision towers."""
