"""Building blocks that compose with every transform, in any order and to any depth."""

RUNS_USER_OPERATIONS = True
"""An error from torch in this package may be the fault of the user's code. See `failures.is_our_fault`."""
