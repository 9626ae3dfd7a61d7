"""FedBN (Li et al., 2021): each site keeps its own batch norm, statistics, scale and shift alike.

FedBN gives an unseen site no model. As its authors advise, that site gets the average of the sites'
batch norm, so those tensors are sent, as in FedAvg; the sites just never load the average.
"""

from torch import nn

from fedwin.federation.rounds import ServerRound, State
from fedwin.methods.base import ON_BATCH_NORM, Method, batch_norm_names
from fedwin.models.parts import require_batch_norm


class FedBn(Method):
    dp_obstacle = ON_BATCH_NORM, "group_norm"

    def kept(self, model: nn.Module) -> set[str]:
        return batch_norm_names(model)

    def server_start(self, state: State, server: ServerRound) -> State:
        nearest = "method=fedwin, which gives each site a private norm"
        require_batch_norm(server.model, self.settings.name, "keeps each site's batch norm", nearest)
        return super().server_start(state, server)


METHOD = FedBn
PRINTED_NAME = "FedBN"
