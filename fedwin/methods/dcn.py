"""DCN: FedWIN's two views, in early stages too, with no window or consistency loss.

Its settings, in `configs/method/dcn.yaml`, make it so.
"""

from fedwin.methods.fedwin import FedWin


class Dcn(FedWin):
    needs_bank = True


METHOD = Dcn
