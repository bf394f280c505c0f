"""Tensor programs: recording, simplifying and replaying them, and their stored form."""
