"""Kronecker and diagonal approximations of the Gauss-Newton matrix and of the empirical Fisher."""
