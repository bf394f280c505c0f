"""Derivatives through a training run."""
