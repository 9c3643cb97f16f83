"""What every op needs: registration, back-end choice, and the loaders for native and GPU code."""
