"""Symmetric matrices known by their products, and solvers for them. Nothing here knows of models."""
