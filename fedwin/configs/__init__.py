"""Hydra's configuration groups and their typed schema."""
