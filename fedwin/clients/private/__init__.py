"""Differential privacy for each patient or image: DP-SGD, what may use it, and a site's budget."""
