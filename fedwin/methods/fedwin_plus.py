"""FedWIN's network with probes: its name switches `probe.enabled` on."""

from fedwin.methods.fedwin import METHOD

__all__ = ["METHOD"]
PRINTED_NAME = "FedWIN+"
