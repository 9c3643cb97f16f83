"""One new token of each sequence through pre-RMSNorm decoder layers, on their weights. It serves only inference."""
