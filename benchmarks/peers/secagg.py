"""A round of Flower's FedAvg, with or without its SecAgg+, where each site takes one step on noise.

The clients answer in the server's process, so neither Ray nor a network is timed.
"""

import copy
import statistics
import time
from collections.abc import Iterable

import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.server.workflow.default_workflows import default_fit_workflow
from flwr.supercore.task_identity import TaskIdentity

import fedwin
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig

MOST_SHARES = 9  # a site and eight neighbours, as a site of fedwin's has at 50


class Site(NumPyClient):
    def __init__(self, model: torch.nn.Module, shape: tuple[int, ...]) -> None:
        self.model, self.shape = model, shape

    def arrays(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]

    def fit(self, parameters, config):
        for own, given in zip(self.arrays(), parameters, strict=True):
            own.copy_(torch.from_numpy(given))
        optimiser = torch.optim.SGD(self.model.train().parameters(), 0.001, 0.9)
        self.model(torch.randn(self.shape)).logsumexp(1).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        return [tensor.numpy() for tensor in self.arrays()], self.shape[0], {}


class OwnProcess:
    """As much of a `Grid` as the workflows use."""

    def __init__(self, app: ClientApp, nodes: range) -> None:
        self.app, self.contexts = app, {node: Context(1, node, {}, RecordDict(), {}) for node in nodes}

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None = None) -> list[Message]:
        sent = map(copy.deepcopy, messages)  # they share records, which a client changes. No bytes are copied
        return [self.app(message, self.contexts[message.metadata.dst_node_id]) for message in sent]


def round_seconds(keys: list[str]) -> float:
    """The median time of as many rounds as fedwin's side times."""
    config = compose(RunConfig, keys)
    torch.set_num_threads(config.threads)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    site = Site(fedwin.network(*keys), (config.data.synthetic.max_images, *config.data.input_shape))
    site.fit([tensor.numpy() for tensor in site.arrays()], {})  # it loads code
    masked, nodes = config.privacy.secure_aggregation, range(2, 2 + config.num_clients)
    grid = OwnProcess(ClientApp(lambda context: site.to_client(), [secaggplus_mod] if masked else []), nodes)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), strategy=FedAvg(accept_failures=False))
    for node in nodes:
        context.client_manager.register(GridClientProxy(node, grid, 1))
    start = ndarrays_to_parameters([tensor.numpy() for tensor in site.arrays()])
    context.state[MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(start, True)
    workflow = SecAggPlusWorkflow(min(len(nodes), MOST_SHARES), 0.6) if masked else default_fit_workflow
    seconds = []
    for number in range(1, config.rounds):
        context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: number})
        before, start = context.state[MAIN_PARAMS_RECORD], time.perf_counter()
        workflow(grid, context)
        seconds.append(time.perf_counter() - start)
        if context.state[MAIN_PARAMS_RECORD] is before:
            raise SystemExit("Flower's round gave no new weights.")
    return statistics.median(seconds)
