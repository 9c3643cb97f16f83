"""Linear layers whose weight depends on each token's modality."""
