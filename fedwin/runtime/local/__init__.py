"""Simulated sites on this machine."""
