"""From a model, a batch and a loss to a pure function of the parameters."""

RUNS_USER_OPERATIONS = True
"""An error from torch in this package may be the fault of the user's code. See `failures.is_our_fault`."""
