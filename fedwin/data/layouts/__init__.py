"""Folders: from a tree to a row for each image."""

from fedwin.compat import former_module

__getattr__ = former_module(__name__)
