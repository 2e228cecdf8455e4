"""Integer-encoded events, and the sparse matrices that models are trained on."""
