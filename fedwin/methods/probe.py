"""Probes alone: no network is trained. Its name switches `probe.enabled` on."""

from torch import Tensor, nn

from fedwin.methods.base import Method


class NoNetwork(nn.Module):
    """It stands where the network would, and has no tensors."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, images: Tensor) -> Tensor:
        return images.new_zeros(images.shape[0], self.outputs)


METHOD = Method
PRINTED_NAME = "Probes"
