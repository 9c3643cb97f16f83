"""New tokens through pre-RMSNorm decoder layers, on their weights. It serves only inference."""
