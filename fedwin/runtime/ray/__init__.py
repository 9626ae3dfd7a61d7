"""Simulated sites on Ray."""
