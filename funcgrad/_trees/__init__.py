"""Nested containers of tensors: their order, and their layouts as vectors."""

RUNS_USER_OPERATIONS = True
"""An error from torch in this package may be the fault of the user's code. See `failures.is_our_fault`."""
