"""Compare results with the unmodified model in plain autograd, for the engine and for `check`."""

RUNS_USER_OPERATIONS = True
"""An error from torch in this package may be the fault of the user's code. See `failures.is_our_fault`."""
