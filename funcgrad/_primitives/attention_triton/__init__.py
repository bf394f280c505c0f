"""Attention's four stages as Triton kernels. Only `tiles` and `kernels` import Triton, and they load on first use."""
