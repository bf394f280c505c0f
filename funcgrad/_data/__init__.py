"""Batches and their samples: padding, packing, graphs and loaders."""
