"""The strategy and a site, for a Flower user's own `ServerApp` and `ClientApp`. See docs/flower.md."""

from fedwin.workflows.hospital import Hospital, add_hospital
from fedwin.workflows.own_server import FedWin

__all__ = ["FedWin", "Hospital", "add_hospital"]
