"""Triton kernels for second derivatives that torch would compute in many small passes over their rows."""
