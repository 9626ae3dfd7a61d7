"""Clients that take turns in the server's own process."""

from flwr.app import Context, Message

from fedwin.clients.setup import Setup
from fedwin.runtime.hosting import answer_on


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
