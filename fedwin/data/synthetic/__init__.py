"""The generated hospitals."""

from fedwin.compat import former_module

__getattr__ = former_module(__name__)
