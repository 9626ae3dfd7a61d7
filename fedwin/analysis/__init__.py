"""Intervals, the bootstrap and paired differences."""
