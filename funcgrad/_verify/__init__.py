"""The untouched model and the comparisons with it, for the engine and for `check`."""
