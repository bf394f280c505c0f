"""Many operators, layers and models, each held against plain autograd. Run all with `python -m tests.sweep`."""
