"""Compare results with the unmodified model in plain autograd, for the engine and for `check`."""
