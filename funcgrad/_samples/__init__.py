"""Per-sample gradients and their reductions."""
