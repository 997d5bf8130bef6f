"""Kernels in Triton and C, each with a reference implementation in torch or numpy."""
