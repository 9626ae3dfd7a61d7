"""From a mask's file to a class for each pixel."""

from fedwin.compat import former_module

__getattr__ = former_module(__name__)
