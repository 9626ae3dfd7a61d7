"""From a file's bytes to pixels."""

from fedwin.compat import former_module

__getattr__ = former_module(__name__)
