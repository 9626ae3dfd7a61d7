"""Finding what would spoil a study."""

from fedwin.compat import former_module

__getattr__ = former_module(__name__)
