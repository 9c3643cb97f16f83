"""What the other folders of `hf` build on: overriding a module, finding a model's parts, and state."""
