"""Nested containers of tensors: their order, and their layouts as vectors."""
