"""Running the ClientApp in this process: a worker's, or the server's own, where clients take turns."""

import copy
import dataclasses

import torch
from flwr.app import Context, Message, RecordDict

from fedwin.clients.app import app as client_app
from fedwin.clients.setup import Setup


def answer_on(device: str, message: Message, context: Context) -> tuple[Message, RecordDict]:
    """The client's reply, computed on `device`, and its new state."""
    setup = Setup.of(context)
    if setup.device != device:
        context = copy.copy(context)
        context.node_config = context.node_config | dataclasses.replace(setup, device=device).node_config()
    # Kernels launch on the current GPU, wherever their tensors are. -1 selects none.
    with torch.cuda.device(device if device.startswith("cuda:") else -1):
        return client_app(message, context), context.state


class InProcess:
    """Without a `device`, each client computes on the one in its setup."""

    def __init__(self, device: str | None = None) -> None:
        self._device = device
        self._waiting: dict[int, tuple[Message, Context]] = {}

    def submit(self, message: Message, context: Context) -> None:
        self._waiting[context.node_id] = message, context

    def replies(self) -> list[Message]:
        if not self._waiting:
            return []
        message, context = self._waiting.pop(next(iter(self._waiting)))
        return [answer_on(self._device or Setup.of(context).device, message, context)[0]]
