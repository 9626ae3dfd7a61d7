"""Domain-Conditioned Normalization: FedWIN's two views, with no window and no consistency loss.

Its settings, in `configs/method/dcn.yaml`, switch those two off.
"""

from fedwin.methods.fedwin import FedWin


class Dcn(FedWin):
    needs_bank = True


METHOD = Dcn
