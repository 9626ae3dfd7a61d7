"""FedWIN's network with probes: its name switches `probe.enabled` on."""

from fedwin.methods.fedwin import UNNOISED, FedWin


class FedWinPlus(FedWin):
    dp_obstacle = UNNOISED, "probe"


METHOD = FedWinPlus
PRINTED_NAME = "FedWIN+"
