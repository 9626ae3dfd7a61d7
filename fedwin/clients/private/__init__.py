"""Differential privacy for each patient or image: DP-SGD, and what may use it."""
