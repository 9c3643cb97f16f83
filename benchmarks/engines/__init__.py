"""Whole engines that answer one request with SmolVLM-256M's real weights, each in a process of its own."""
