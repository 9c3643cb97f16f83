"""The papers' methods, measured on SmolVLM-256M. docs/evidence.md has the method and the results."""
