"""`jit`: whole calls as flat programs. `function.py` is the place to start."""
