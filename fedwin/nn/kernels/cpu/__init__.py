"""Numba kernels for float32 maps in channels-last order."""
