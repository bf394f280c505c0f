"""Inner products of gradients under the inverse of the curvature."""
