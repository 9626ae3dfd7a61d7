"""Manifests: from a sheet to a row for each image."""
