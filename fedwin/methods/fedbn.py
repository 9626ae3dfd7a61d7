"""FedBN (Li et al., 2021): each site keeps its own batch norm, statistics, scale and shift alike.

FedBN gives an unseen site no model. As its authors advise, that site gets the average of the sites'
batch norm, so those tensors are sent, as in FedAvg; the sites just never load the average.
"""

from torch import nn

from fedwin.methods.base import Method, batch_norm_names


class FedBn(Method):
    def kept(self, model: nn.Module) -> set[str]:
        return batch_norm_names(model)


METHOD = FedBn
