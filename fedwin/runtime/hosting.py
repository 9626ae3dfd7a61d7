"""Running the ClientApp on a worker's own device."""

import copy
import dataclasses

import torch
from flwr.app import Context, Message, RecordDict

from fedwin.clients.app import app as client_app
from fedwin.clients.setup import Setup


def answer_on(device: str, message: Message, context: Context) -> tuple[Message, RecordDict]:
    """The client's reply, and its new state."""
    setup = Setup.of(context)
    if setup.device != device:
        context = copy.copy(context)
        context.node_config = {
            **context.node_config,
            **dataclasses.replace(setup, device=device).node_config(),
        }
    # Kernels launch on the current GPU, wherever their tensors are. -1 selects none.
    with torch.cuda.device(device if device.startswith("cuda:") else -1):
        return client_app(message, context), context.state
