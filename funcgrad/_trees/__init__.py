"""Nested containers of tensors: their order, their layouts as vectors, and cutting work into chunks."""
