"""Folders: from a tree to a row for each image."""
