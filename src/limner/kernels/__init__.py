"""Numba kernels on plain arrays, and the CSR matrix container that they operate on."""
