"""Per-sample gradients, and the factors that they are made from."""
