"""The only package that uses private torch APIs. Each is looked up through `probe`."""

RUNS_USER_OPERATIONS = True
"""An error from torch in this package may be the fault of the user's code. See `failures.is_our_fault`."""
