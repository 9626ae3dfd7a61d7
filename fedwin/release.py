"""Which releases of fedwin can work together."""

from fedwin import __version__


def compatible(version: str) -> bool:
    """A server and its nodes must agree on the first two numbers."""
    return version.split(".")[:2] == __version__.split(".")[:2]
